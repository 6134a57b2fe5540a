# What the commands that generate text share.
defaults:
  - common
  - _self_

checkpoint: null         # a folder, a hub id or a run's checkpoints/NAME.ckpt
tokenizer: null          # a folder or a hub id, for a checkpoint that has none
chat: null               # whether a text prompt is a user's turn; null is as the checkpoint says
dtype: auto              # float32, bfloat16 or float16; auto is bfloat16 on a GPU that has it
quantize: null           # store the weights as fp8, int8 or none; null keeps them as exported
kv_cache: null           # how the KV cache is stored: full, fp8, int4 or adaptive (full)
kv_budget: null          # the KV cache's memory, such as 2GB; beyond it, requests wait in host memory
draft_model: null        # a block drafter or a smaller causal model, for sampler=verified
batch_size: 32           # the most requests in one forward pass

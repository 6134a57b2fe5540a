# What the commands that generate text share.
defaults:
  - common
  - _self_

checkpoint: null         # a folder or a hub id
tokenizer: null          # a folder or a hub id, for a checkpoint that has none
chat: null               # whether a text prompt is a user's turn; null is as the checkpoint says
dtype: float32           # float32, bfloat16 or float16
quantize: null           # fp8, int8 or none; null is as exported
kv_cache: null           # full, fp8, int4 or adaptive (full)
kv_budget: null          # cache memory, such as 2GB; beyond it requests wait in host memory
batch_size: 32           # requests in one pass

defaults:
  - base
  - model: inherit
  - _self_

checkpoint: null         # a folder or a hub id, in place of a preset
vocab_size: null         # the size of a preset's vocabulary (49152)
device: auto             # auto, cpu, cuda or cuda:N
dtype: auto              # float32, bfloat16 or float16; auto is bfloat16 on a GPU that has it
quantize: null           # store the weights as fp8, int8 or none
kv_cache: null           # how the KV cache is stored: full, fp8, int4 or adaptive (full)
kv_budget: null          # the KV cache's memory, such as 2GB
draft_model: null        # a block drafter or a smaller causal model, for sampler=verified
mask_token_id: null      # the mask token, for an imported checkpoint that does not name it
attention: null          # full or block, for an imported diffusion model that does not say

modes: null              # any of diffusion, verified and autoregressive; null is all that the model supports
batch_sizes: [1, 8, 32]
lengths: [32, 128]       # tokens in a reply
prompt_length: 128       # tokens in a prompt
block_size: 32           # tokens in a diffusion block
refinement_steps: 4      # diffusion takes exactly this many passes for each block
format: markdown         # markdown, csv or latex

hydra:
  help:
    template: |
      Time the engine on a checkpoint, or on a preset with random weights. It measures no quality.

        mercury bench model=smol
        mercury bench checkpoint=runs/a/export batch_sizes=1 lengths=[32,512] quantize=int8

      Options, given as name=value:

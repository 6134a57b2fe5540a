defaults:
  - base
  - model: inherit
  - _self_

checkpoint: null         # a folder or a hub id, in place of a preset
vocab_size: null         # of a preset (49152)
device: auto
dtype: float32
quantize: null           # fp8, int8 or none
kv_cache: null           # full, fp8, int4 or adaptive
kv_budget: null
mask_token_id: null      # for an imported checkpoint that does not name its own

modes: null              # of diffusion, verified and autoregressive; null is all that the model has
batch_sizes: [1, 8, 32]
lengths: [32, 128]       # of the replies
prompt_length: 128
block_size: 32
refinement_steps: 4      # diffusion takes exactly these for each block
format: markdown         # or csv or latex

hydra:
  help:
    template: |
      Time the engine on a checkpoint, or on a preset with random weights. It measures no quality.

        mercury bench model=smol
        mercury bench checkpoint=runs/a/export batch_sizes=1 lengths=[32,512] quantize=int8

      Options, given as name=value:

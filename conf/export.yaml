defaults:
  - base
  - _self_

checkpoint: null         # a folder or a hub id
output: null             # a new folder
dtype: float32           # float32, bfloat16 or float16
quantize: null           # fp8, int8 or none; null is as it is
mask_token_id: null      # these four are for an imported checkpoint that lacks them
block_size: null
tokenizer: null
chat: null

hydra:
  help:
    template: |
      Write a copy of a model as an export, in any precision.

        mercury export checkpoint=runs/a/export output=runs/a/fp8 quantize=fp8 dtype=bfloat16

      Options, given as name=value:

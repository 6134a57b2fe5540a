defaults:
  - quiet
  - _self_

checkpoint: null         # the model to copy
output: null             # a new folder
dtype: float32           # float32, bfloat16 or float16
quantize: null           # fp8 or none; null is as it is

hydra:
  help:
    template: |
      Write a copy of a model in another precision.

        mercury export checkpoint=runs/a/export output=runs/a/fp8 quantize=fp8 dtype=bfloat16

      Options, given as name=value:

      $CONFIG

defaults:
  - base
  - model: inherit
  - _self_

checkpoint: null         # a folder or a hub id, in place of a preset
vocab_size: null         # of a preset (50258)
length: null             # tokens in a sequence (a checkpoint's context, or 1024)
memory: 80GB
dtype: bfloat16
quantize: null           # fp8, int8 or none
kv_cache: null           # full, fp8, int4 or adaptive

hydra:
  help:
    template: |
      Print what a preset or a checkpoint costs, without allocating its weights.

        mercury info model=moe_large length=4096 memory=80GB quantize=fp8 kv_cache=adaptive
        mercury info checkpoint=runs/a/export

      Options, given as name=value:

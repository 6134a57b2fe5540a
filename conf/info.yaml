defaults:
  - base
  - model: inherit
  - _self_

checkpoint: null         # a folder or a hub id, in place of a preset
vocab_size: null         # the size of a preset's vocabulary (50258)
length: null             # tokens in a sequence (a checkpoint's context, or 1024)
memory: 80GB             # the memory that the largest batch must fit in
dtype: bfloat16          # float32, bfloat16 or float16
quantize: null           # store the weights as fp8, int8 or none
kv_cache: null           # how the KV cache is stored: full, fp8, int4 or adaptive (full)

hydra:
  help:
    template: |
      Print what a preset or a checkpoint costs, without allocating its weights.

        mercury info model=moe_large length=4096 memory=80GB quantize=fp8 kv_cache=adaptive
        mercury info checkpoint=runs/a/export

      With the options of `mercury train`, it estimates the memory that the run needs on each device.

        mercury info experiment=owt_block trainer=fsdp trainer.devices=8 trainer.device_memory=40GB

      Options, given as name=value:

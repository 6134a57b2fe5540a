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
seed: null               # with the prompt, it fixes the reply
temperature_schedule: null  # over a block's passes: constant, linear, or learned by mercury calibrate
stop: null               # text that ends a reply, or a list of such
ignore_eos: null         # true runs on to max_tokens
suffix: null             # text after the reply, for models that fill a gap
response_format: null    # json_object, a JSON schema, or a file that holds one
cache: null              # exact or none; for whole-sequence models none, prefix or dual

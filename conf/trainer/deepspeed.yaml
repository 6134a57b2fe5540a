# ZeRO: stage 1 shards the optimizer state, 2 the gradients too, and 3 the weights too.
defaults:
  - default
  - _self_

strategy: deepspeed
zero_stage: 2
devices: null

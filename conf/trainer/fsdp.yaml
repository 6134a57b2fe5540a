# Weights, gradients and optimizer state are sharded (FSDP2).
defaults:
  - default
  - _self_

strategy: fsdp
devices: null

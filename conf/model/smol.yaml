# The shape of SmolLM2-135M, on which speed is compared.
defaults:
  - inherit
  - _self_

layers: 30
width: 576
heads: 9
kv_heads: 3
head_width: 64
mlp_width: 1536
qk_norm: false

defaults:
  - inherit
  - _self_

layers: 4
width: 128
heads: 4
kv_heads: 1
head_width: 32
mlp_width: 384

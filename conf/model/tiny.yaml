defaults:
  - inherit
  - _self_

layers: 3
width: 96
heads: 4
kv_heads: 1
head_width: 24
mlp_width: 256

defaults:
  - inherit
  - _self_

layers: 12
width: 768
heads: 12
kv_heads: 3
head_width: 64
mlp_width: 2048

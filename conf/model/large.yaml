defaults:
  - inherit
  - _self_

layers: 24
width: 2048
heads: 16
kv_heads: 4
head_width: 128
mlp_width: 5632

defaults:
  - large
  - _self_

moe:
  experts: 128
  active: 2
  expert_width: 1408
  shared: 2
  dense_layers: 1

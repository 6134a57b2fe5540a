defaults:
  - tiny
  - _self_

mlp_width: 192           # what two experts and the shared one add up to

moe:
  experts: 128
  active: 2
  expert_width: 64
  shared: 1
  dense_layers: 1
  router: sigmoid

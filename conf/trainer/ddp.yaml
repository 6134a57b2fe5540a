# Each device holds the whole model.
defaults:
  - default
  - _self_

devices: null

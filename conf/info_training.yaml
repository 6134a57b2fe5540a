# `mercury info` with the options of a training run.
defaults:
  - train
  - _self_

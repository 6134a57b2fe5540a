defaults:
  - /shared/questions@_here_
  - _self_

name: gpqa
path: null               # one of its CSV files
subset: null             # to fetch: diamond, main or extended (diamond). The data set is gated
seed: 0                  # of the options' order

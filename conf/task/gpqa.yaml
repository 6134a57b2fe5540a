defaults:
  - /shared/questions@_here_
  - _self_

name: gpqa
path: null               # one of GPQA's CSV files; null fetches it, which needs access to the gated data set
subset: null             # which subset to fetch: diamond, main or extended; null is diamond
seed: 0                  # decides the order of the four choices
reshuffle: true          # whether each further sample of a question gets another order

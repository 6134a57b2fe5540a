defaults:
  - /shared/questions@_here_
  - /shared/code@_here_
  - _self_

name: humaneval
path: null               # null fetches it

defaults:
  - /shared/questions@_here_
  - /shared/code@_here_
  - _self_

name: humaneval
path: null               # a file with `prompt`, `test` and `entry_point`; null fetches it

defaults:
  - /shared/questions@_here_
  - /shared/code@_here_
  - _self_

name: mbpp
path: null               # a file with `prompt` and `test_list`; null fetches the 257 sanitized test problems

defaults:
  - /shared/questions@_here_
  - _self_

name: gsm8k
path: null               # a file with `question` and `answer`; null fetches the test set

defaults:
  - /shared/questions@_here_
  - _self_

name: math
path: null               # a file with `problem` and `answer` or `solution`; null fetches MATH-500
full: false              # true fetches all 5,000 test problems

defaults:
  - /shared/questions@_here_
  - _self_

name: math
path: null               # rows of `problem` and `answer` or `solution`; null fetches MATH-500
full: false              # true fetches all 5,000 test problems

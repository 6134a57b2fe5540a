defaults:
  - /shared/questions@_here_
  - /shared/puzzles@_here_
  - _self_

name: sudoku
path: null               # a file with `puzzle` and `solution`; null generates puzzles
size: 4                  # of a generated grid: 4 or 9
blanks: null             # in a generated puzzle; null is 7 to 12 at size 4, and 30 to 45 at size 9

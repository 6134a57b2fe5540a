defaults:
  - /shared/questions@_here_
  - /shared/puzzles@_here_
  - _self_

name: countdown
path: null               # a file with `input` and `output`; null generates puzzles
numbers: 3               # in a generated puzzle

defaults:
  - /shared/questions@_here_
  - _self_

name: aime
path: null               # rows of `problem` and `answer` or `expected_answer`
year: null               # to fetch: 2024 or 2025 (2025)

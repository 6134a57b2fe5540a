defaults:
  - /shared/questions@_here_
  - _self_

name: aime
path: null               # a file with `problem` and `answer` or `expected_answer`; null fetches it
year: null               # which year to fetch, 2024 or 2025; null is 2025

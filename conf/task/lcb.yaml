defaults:
  - /shared/questions@_here_
  - /shared/code@_here_
  - _self_

name: lcb
path: null               # a file, or a folder of the releases' files; null fetches them
release: null            # such as release_v6, v6 or v4_v5; null is release_v6, or all of task.path
start_date: null         # keep the problems from this day on, such as 2024-08-01
end_date: null           # keep the problems up to and including this day

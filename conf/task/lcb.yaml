defaults:
  - /shared/questions@_here_
  - /shared/code@_here_
  - _self_

name: lcb
path: null               # a file, or a folder of the release's files; null fetches them
release: null            # release_v6, v6 or v4_v5 (release_v6, or all of path)
start_date: null         # such as 2024-08-01; both ends count
end_date: null

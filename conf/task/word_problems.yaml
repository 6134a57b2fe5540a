# Generated from `seed`. No seed gives a problem that experiment=quickstart trains on.
defaults:
  - /shared/questions@_here_
  - _self_

name: word_problems
count: 500
seed: 0
min_steps: 2
max_steps: 4

# The problems are generated. No seed gives one that experiment=quickstart trains on.
defaults:
  - /shared/questions@_here_
  - _self_

name: word_problems
count: 500               # how many problems are generated
seed: 0                  # decides which problems they are
min_steps: 2             # the fewest additions or subtractions in a problem
max_steps: 4             # the most additions or subtractions in a problem

# @package _global_
# Generated word problems: a toy task that two CPU cores learn in minutes.
defaults:
  - override /model: tiny

run_dir: runs/quickstart
threshold: 0.95

data:
  word_problems:
    count: 16000
    seed: 0
    min_steps: 2
    max_steps: 4
  batch_size: 8

objective:
  min_time: 0.3          # a few passes never meet a nearly clean block

trainer:
  max_steps: 2000

# @package _global_
# Generated Countdown problems. No set of numbers of the public test file is among them.
defaults:
  - override /model: tiny
  - override /task: countdown

run_dir: runs/countdown
refinement_steps: 16

task:
  instructions: false    # the training rows have none
  numbers: ${data.countdown.numbers}

data:
  countdown:
    count: 100000
    seed: 0
    numbers: 3
  max_length: 128
  batch_size: 32

trainer:
  max_steps: 4000
  val_samples: 0
  val_rows: 64

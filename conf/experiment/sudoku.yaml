# @package _global_
# Generated Sudoku puzzles. No complete grid of the public test file is among them.
defaults:
  - override /model: tiny
  - override /task: sudoku

run_dir: runs/sudoku
refinement_steps: 16
block_size: 17           # a grid of 4 x 4, and its end token

task:
  instructions: false    # the training rows have none
  size: ${data.sudoku.size}
  blanks: ${data.sudoku.blanks}

data:
  sudoku:
    count: 40000
    seed: 0
    size: 4
    blanks: null
  max_length: 192
  batch_size: 32

trainer:
  max_steps: 1500
  val_every_n_steps: 250
  val_samples: 0
  val_rows: 64

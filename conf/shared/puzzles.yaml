# The options of Countdown and Sudoku.
count: 500               # how many puzzles are generated, if there is no task.path
seed: 0                  # decides which puzzles they are
instructions: null       # whether a prompt states the rules; null is true for a pretrained model

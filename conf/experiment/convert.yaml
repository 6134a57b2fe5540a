# @package _global_
# Give an autoregressive checkpoint (init_from) a mask token, and train its noisy stream on
# data.path. The next-token loss keeps the clean stream. docs/models.md says what budget this takes.
defaults:
  - override /model: inherit
  - override /optimizer: adamw  # on a batch this small, a Muon step costs more than the gradient

run_dir: runs/convert
init_from: ''            # required

data:
  max_length: 128
  batch_size: 2

optimizer:
  lr: null               # by the size of the model
  ema_decay: 0

trainer:
  max_steps: 100
  val_every_n_steps: 50
  val_rows: 16
  val_samples: 0

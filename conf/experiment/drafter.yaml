# @package _global_
# Freeze an autoregressive checkpoint (init_from), and train a drafter for it on data.path.
# sampler=verified then gives the checkpoint's own replies in fewer passes.
defaults:
  - override /model: inherit
  - override /optimizer: adamw

run_dir: runs/drafter
init_from: ''            # required
sampler: verified
block_size: 4

drafter:
  rank: 32

objective:
  targets: clean_stream
  min_time: 0.95         # a draft is made in one pass, from masks alone

data:
  max_length: 512
  batch_size: 1

optimizer:
  lr: 1.0e-3
  warmup_steps: 20
  ema_decay: 0

trainer:
  max_steps: 400
  val_rows: 16
  val_samples: 0

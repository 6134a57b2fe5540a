# @package _global_
# Train a block drafter for an autoregressive checkpoint (init_from), on that checkpoint's own
# replies to a file of prompts (data.path). The export gives the same replies sooner.
defaults:
  - override /model: inherit
  - override /schedule: inherit
  - override /objective: inherit

run_dir: runs/block_drafter
init_from: ''            # required
sampler: verified
block_size: 4            # the tokens that one pass of the drafter guesses

block_drafter:
  layers: 1
  quantize: int8

teacher:
  sampler: autoregressive
  temperature: 0
  max_tokens: 256

data:
  limit: 640
  max_length: 768
  batch_size: 4

optimizer:
  lr: 6.0e-3
  muon_lr: 1.2e-2
  warmup_steps: 20
  ema_decay: 0

trainer:
  max_steps: 400
  val_every_n_steps: 100

# @package _global_
# One masked diffusion model over a caption and its picture. digits.py supplies the data.
defaults:
  - override /model: tiny
  - override /objective: mdlm
  - override /loss: caption_weighted

data:
  max_length: 66         # the start token, the caption, and 64 pixels
  batch_size: 32
  validation_share: 0

trainer:
  max_steps: 2500
  val_samples: 0

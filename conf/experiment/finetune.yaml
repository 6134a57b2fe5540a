# @package _global_
# Go on from a checkpoint (init_from) on prompt/response rows or chats (data.path).
defaults:
  - override /model: inherit
  - override /schedule: inherit
  - override /objective: inherit

run_dir: runs/finetune

data:
  batch_size: 8

optimizer:
  lr: null               # by the size of the model

trainer:
  max_steps: 500

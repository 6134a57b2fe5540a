# @package _global_
# Improve a checkpoint (init_from) on a task by reinforcement learning. See docs/rl.md.
defaults:
  - finetune
  - _self_

run_dir: runs/rl
init_from: ''            # required

rl:
  likelihood: grpo

data:
  batch_size: 128

optimizer:
  default_lr_scale: 0.1
  weight_decay: 0.0
  warmup_steps: 10

trainer:
  max_steps: 500
  val_every_n_steps: 100
  val_questions: 256

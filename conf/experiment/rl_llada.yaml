# @package _global_
# ESPO on LLaDA-8B-Instruct and Countdown. This has not been run; docs/rl.md has its targets.
defaults:
  - rl
  - override /task: countdown
  - override /optimizer: adamw
  - override /trainer: fsdp
  - _self_

run_dir: runs/rl_llada
init_from: GSAI-ML/LLaDA-8B-Instruct
sampler: confidence
max_tokens: 256
refinement_steps: 16     # for a block of 32, so two tokens in each pass

lora:
  rank: 128
  alpha: 64

rl:
  likelihood: espo
  group_size: 6
  advantage: leave_one_out
  negative_weight: 1.0
  steps_per_round: 8
  kl_weight: 0.003
  questions: 200000

data:
  max_length: 512
  batch_size: 96

optimizer:
  lr: 3.0e-6
  betas: [0.9, 0.99]
  weight_decay: 0.01
  decay_share: 0.0
  clip_norm: 0.2
  ema_decay: 0.0

trainer:
  max_steps: 10000
  val_every_n_steps: 500
  accumulate_grad_batches: 4
  gradient_checkpointing: true

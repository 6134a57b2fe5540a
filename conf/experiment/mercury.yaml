# @package _global_
# 128 experts with both streams, on 8 nodes of 8 GPUs. Give data.path a corpus to match the model.
# Inception has published no recipe: these settings are a starting point, and have no target.
defaults:
  - override /model: moe_large
  - override /trainer: fsdp

run_dir: runs/mercury
block_size: 32

model:
  moe:
    router: sigmoid

data:
  path: hf:Skylion007/openwebtext
  tokenizer: openai-community/gpt2
  max_length: 4096
  batch_size: 512
  workers: 2

optimizer:
  lr: 3.0e-4
  muon_lr: 2.0e-3
  warmup_steps: 2000
  decay_share: 0.2
  ema_decay: 0.999

trainer:
  max_steps: 250000
  devices: 8
  num_nodes: 8
  expert_parallel: 64
  micro_batch_tokens: 8192
  gradient_checkpointing: true
  val_every_n_steps: 5000
  val_samples: 0         # each pass of a sample would gather the whole model
  checkpoint_every_n_steps: 1000

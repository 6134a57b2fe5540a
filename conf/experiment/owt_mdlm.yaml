# @package _global_
# MDLM on OpenWebText: 524B tokens in rows of 1,024. The other owt_ recipes change its objective.
defaults:
  - override /model: base
  - override /objective: mdlm
  - override /optimizer: adamw

run_dir: runs/owt_mdlm
dropout: 0.1

data:
  path: hf:Skylion007/openwebtext
  tokenizer: openai-community/gpt2
  max_length: 1024
  short_share: 0.0
  batch_size: 512
  workers: 2

optimizer:
  lr: 3.0e-4
  betas: [0.9, 0.999]
  weight_decay: 0.0
  warmup_steps: 2500
  decay_share: 0.0
  ema_decay: 0.9999

trainer:
  max_steps: 1000000
  log_every_n_steps: 100
  val_every_n_steps: 10000
  checkpoint_every_n_steps: 1000
  val_rows: 2048

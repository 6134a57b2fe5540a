# @package _global_
# A 1M-parameter model on a text file (data.path), in about ten minutes on two CPU cores.
run_dir: runs/pretrain_tiny
refinement_steps: 16     # prose at this size needs nearly a pass per token
max_tokens: 128

data:
  max_length: 256
  batch_size: 8

trainer:
  max_steps: 1200

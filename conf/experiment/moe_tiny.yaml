# @package _global_
# 128 experts on a text file (data.path), in about ten minutes on two CPU cores.
# Its dense twin is the same command with model=tiny model.mlp_width=192.
defaults:
  - pretrain_tiny
  - override /model: moe_tiny

run_dir: runs/moe_tiny

trainer:
  max_steps: 1000

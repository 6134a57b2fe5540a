# @package _global_
# Block diffusion on OpenWebText, at block 4. docs/training.md has the published target.
defaults:
  - owt_mdlm
  - _self_
  - override /objective: block

run_dir: runs/owt_block
block_size: 4

objective:
  next_token_weight: 0.0

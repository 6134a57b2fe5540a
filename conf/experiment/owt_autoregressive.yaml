# @package _global_
# The autoregressive baseline on OpenWebText. docs/training.md has the published target.
defaults:
  - owt_mdlm
  - override /objective: autoregressive

run_dir: runs/owt_autoregressive

# @package _global_
# SEDD on OpenWebText. docs/training.md has the published target.
defaults:
  - owt_mdlm
  - override /objective: sedd

run_dir: runs/owt_sedd

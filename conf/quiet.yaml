# Hydra writes no log and no folder of its own.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:run_dir,runs}
    subdir: .
  job:
    chdir: false

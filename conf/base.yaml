# What every command shares. `declared_options` is not a file: mercury/cli/options.py makes it from
# the decoding options in mercury/engine/options.py and from the options of plugins. The rest stops
# Hydra from writing a log or a folder of its own.
defaults:
  - declared_options
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:run_dir,runs}
    subdir: .
  job:
    chdir: false

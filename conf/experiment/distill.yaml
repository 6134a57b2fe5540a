# @package _global_
# Teach a checkpoint (init_from) to reach in a few passes what it writes in many. The prompts come
# from data.path, or else are generated word problems; no answer in the data is trained on.
defaults:
  - finetune
  - _self_

run_dir: runs/distill
init_from: ''            # required

teacher:
  sampler: threshold

objective:
  min_time: 0.0          # the hardest tokens are the last that a trajectory settles

data:
  limit: 4000
  word_problems:
    count: 4000
    seed: 1
    min_steps: 2
    max_steps: 4

defaults:
  - inference
  - task: generation     # only its prompts are used
  - _self_

rounds: 6                # steps of the fit
replies: 256             # replies that are drawn in each round
limit: null              # use only this many prompts
output: null             # a new folder for the result; null changes the checkpoint's own config.json

hydra:
  help:
    template: |
      Fit temperature_schedule=learned on held-out prompts, and save it with the checkpoint.

        mercury calibrate checkpoint=runs/a/export task=word_problems task.seed=1
        mercury calibrate checkpoint=runs/a/export task=generation task.path=openings.txt

      Options, given as name=value:

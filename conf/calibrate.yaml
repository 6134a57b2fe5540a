defaults:
  - inference
  - task: generation     # only its prompts are used
  - _self_

rounds: 6
replies: 256             # in each round
limit: null              # only the first prompts
output: null             # a new folder; null changes the checkpoint's own config.json

hydra:
  help:
    template: |
      Fit temperature_schedule=learned on held-out prompts, and save it with the checkpoint.

        mercury calibrate checkpoint=runs/a/export task=word_problems task.seed=1
        mercury calibrate checkpoint=runs/a/export task=generation task.path=openings.txt

      Options, given as name=value:

defaults:
  - inference
  - task: word_problems
  - _self_

run_dir: runs/eval/${now:%Y-%m-%d_%H-%M-%S}
limit: null              # only the first rows
predictions: null        # a JSONL file of `id` and `text` to grade, in place of a checkpoint

hydra:
  help:
    template: |
      Score a model, or saved predictions, on a task. Decoding is greedy unless told otherwise.

        mercury evaluate checkpoint=runs/a/export task=gsm8k task.path=test.jsonl limit=100
        mercury evaluate -m checkpoint=runs/a/export task=word_problems refinement_steps=1,2,4,8
        mercury evaluate task=gsm8k task.path=test.jsonl predictions=saved.jsonl

      $APP_CONFIG_GROUPS
      Options, given as name=value (null takes the checkpoint's default):

      $CONFIG

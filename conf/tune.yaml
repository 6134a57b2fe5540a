defaults:
  - inference
  - task: word_problems
  - _self_

allowed_loss: 0.01       # the accuracy that may be lost against one token per pass; 0.01 is one point
limit: null              # use only this many items; half are for the search, and half confirm it
output: null             # a new folder for the result; null changes the checkpoint's own config.json

hydra:
  help:
    template: |
      Find the fastest decoding that keeps a task's accuracy, and save it as a checkpoint's default.
      Decoding options that you give are not searched. It is greedy unless told otherwise.

        mercury tune checkpoint=runs/a/export task=word_problems task.seed=1 batch_size=1
        mercury tune checkpoint=runs/a/export task=gsm8k task.path=dev.jsonl allowed_loss=0.02

      Options, given as name=value:

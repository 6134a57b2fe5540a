defaults:
  - train
  - _self_

rows: 3                  # how many rows to show

hydra:
  help:
    template: |
      Show what a run would train on, token by token. It takes the options of `mercury train`.

        mercury data experiment=finetune init_from=runs/a/export data.path=chat.jsonl
        mercury data data.path=table.csv data.columns.prompt=problem data.columns.response=solution

      Options, given as name=value:

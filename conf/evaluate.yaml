defaults:
  - inference
  - task: word_problems
  - _self_
  - experiment: null

run_dir: runs/eval/${now:%Y-%m-%d_%H-%M-%S-%f}  # the same command with the same run_dir resumes
limit: null              # use only this many items of the task
predictions: null        # a JSONL file of `id` and `text` to grade, in place of a checkpoint
endpoint: null           # a server to ask, such as http://127.0.0.1:8000, in place of a checkpoint
endpoint_model: null     # which of the server's models to ask, if it has several
reasoning_effort: null   # sent to the endpoint, such as low or high
encoding: null           # of the predictions and the task's files, such as gb18030
workers: 1               # processes that share the items; use one for each GPU
rows: null               # makes a table: maps each row's name to the options that the row changes

hydra:
  help:
    template: |
      Score a model, or saved predictions, on a task. Unless told otherwise, it decodes with
      temperature=0, seed=0, and the task's own max_tokens and stop.

        mercury evaluate checkpoint=runs/a/export task=gsm8k task.path=test.jsonl limit=100
        mercury evaluate -m checkpoint=runs/a/export task=word_problems refinement_steps=1,2,4,8
        mercury evaluate task=gsm8k task.path=test.jsonl predictions=saved.jsonl
        mercury evaluate experiment=table_fast_dllm workers=8

      Options, given as name=value (null takes the checkpoint's default):

defaults:
  - inference
  - _self_

prompts: null            # a file of prompts, in any form that training reads; or use --prompt
prompt_column: null      # if its rows have none of the usual names
output: null             # a JSONL file for the replies; standard output if null
trace: null              # an HTML file that replays how the reply was settled
show: auto               # auto: live in a terminal and plain text in a pipe; passes: every draft

hydra:
  help:
    template: |
      Generate text from an exported model.

        mercury sample checkpoint=runs/a/export --prompt "Any text, as typed" refinement_steps=4
        mercury sample checkpoint=runs/a/export prompts=in.jsonl output=out.jsonl

      Options, given as name=value (null takes the checkpoint's default):

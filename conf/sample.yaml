defaults:
  - inference
  - _self_

prompts: null            # a file of prompts, in any form that training reads; or use --prompt
prompt_column: null      # the column that holds the prompt, if it has none of the usual names
separator: null          # between the prompts of a text file, such as '\n'; null is a blank line
encoding: null           # of that file, such as gb18030; null is UTF-8 or UTF-16
output: null             # a JSONL file for the replies; standard output if null
trace: null              # an HTML file to write, which replays how the reply was unmasked
show: auto               # auto redraws the draft in a terminal and prints text in a pipe; passes prints each draft

hydra:
  help:
    template: |
      Generate text from an exported model.

        mercury sample checkpoint=runs/a/export --prompt "Any text, as typed" refinement_steps=4
        mercury sample checkpoint=runs/a/export prompts=in.jsonl output=out.jsonl

      Options, given as name=value (null takes the checkpoint's default):

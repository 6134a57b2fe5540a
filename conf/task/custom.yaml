defaults:
  - /shared/questions@_here_
  - /shared/code@_here_
  - _self_

name: custom
path: null               # a file of prompts with answers, or of chats that end in an answer
grader: exact            # exact, contains, overlap, number, math, choice or code
prompt_column: null      # the column of the prompts, if it has none of the usual names
answer_column: null      # the column of the answers, if it has none of the usual names

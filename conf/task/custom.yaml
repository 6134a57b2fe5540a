defaults:
  - /shared/questions@_here_
  - /shared/code@_here_
  - _self_

name: custom
path: null               # prompts with answers, or chats that end in one
grader: exact            # exact, contains, overlap, number, math, choice or code
prompt_column: null      # if the rows have none of the usual names
answer_column: null

# The options of every task whose questions have right answers.
shots: 0                 # how many worked examples come before each question
shots_path: null         # a file of worked examples, in the task's format
shots_as_turns: true     # for a chat model; false puts all the examples in one message
samples: 1               # how many replies each question gets, for pass@k and the majority vote
k: null                  # the k of pass@k; null is task.samples

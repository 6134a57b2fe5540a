# What the tasks of questions share.
shots: 0                 # worked examples before each question
shots_path: null         # a file of them, in the task's format
shots_as_turns: true     # for a chat model; false puts them in one message
samples: 1               # replies to each question, for pass@k and the majority vote
k: null                  # of pass@k (samples)

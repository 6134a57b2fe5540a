# The options of every task whose questions have right answers.
shots: 0                 # how many worked examples come before each question
shots_path: null         # a file of worked examples, in the task's format
shots_seed: null         # with a seed, each question gets examples drawn at random; null takes the first
shots_as_turns: true     # for a chat model; false puts all the examples in one message
samples: 1               # how many replies each question gets, for pass@k and the majority vote
k: null                  # the k of pass@k; null is task.samples
encoding: null           # of the task's files, such as gb18030; null is UTF-8 or UTF-16

name: generation
path: null               # a file of prompts; null is eight short built-in ones
separator: null          # what separates the prompts of a text file, as for data.separator
samples: 1               # how many replies each prompt gets
judge: openai-community/gpt2-large  # the causal model that scores the replies, by folder or hub id
judge_device: auto       # the device that the judge runs on
window: 256              # the metrics are also given for each window of this many tokens
encoding: null           # of the task's files, such as gb18030; null is UTF-8 or UTF-16

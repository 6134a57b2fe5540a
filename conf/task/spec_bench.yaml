name: spec_bench
path: null               # Spec-Bench's question.jsonl, or any file with `category` and `turns`
max_characters: null     # leave out the prompts that are longer than this
every: 1                 # ask only every n-th prompt, which keeps the mix of categories
samples: 1               # how many replies each prompt gets
encoding: null           # of the task's files, such as gb18030; null is UTF-8 or UTF-16

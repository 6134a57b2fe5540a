name: needle
lengths: [256, 512, 1024]  # in the model's tokens, including 48 for the reply
depths: [0, 0.25, 0.5, 0.75, 1]  # where the number is hidden, from 0 (the start) to 1 (the end)
count: 4                 # how many prompts there are for each length and depth
seed: 0                  # decides the hidden numbers and their keys
path: null               # a file of filler text; null repeats a few sentences
encoding: null           # of the task's files, such as gb18030; null is UTF-8 or UTF-16

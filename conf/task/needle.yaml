name: needle
lengths: [256, 512, 1024]  # in the model's tokens, with 48 for the reply
depths: [0, 0.25, 0.5, 0.75, 1]
count: 4                 # for each length and depth
seed: 0
path: null               # text to hide it in; null repeats a few sentences

name: backwards
words: [mercury, noise, block]

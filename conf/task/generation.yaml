name: generation
path: null               # of prompts; null is eight short openings
samples: 1               # replies to each
judge: openai-community/gpt2-large  # any causal model of transformers', by folder or hub id
judge_device: auto
window: 256              # figures are also given for each stretch of this many tokens

name: gsm8k
path: null               # JSONL rows of `question` and `answer`; null fetches the test set

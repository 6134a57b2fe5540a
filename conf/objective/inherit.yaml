# null takes the value from init_from. Without init_from it takes the one in block.yaml.
score_entropy_weight: null
next_token_weight: null
scores: null             # normalised or free
whole_sequence: null     # one noisy block per document, with no cache when decoding
min_time: null           # train only on noisier blocks than this; the logged bound covers all
targets: null            # what a masked slot learns: tokens, or clean_stream for its distribution

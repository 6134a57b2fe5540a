# null takes the value from init_from. Without init_from it takes the one in block.yaml.
score_entropy_weight: null
next_token_weight: null
scores: null             # normalised, posterior or free
whole_sequence: null     # one noisy block per document, with no cache when decoding
min_time: null           # train only on noisier blocks than this; the logged bound covers all
targets: null            # what a masked position learns: tokens, or clean_stream for its distribution
denoises: null           # whether there is a noisy stream; null is true if its weight is above 0
predicts_next_token: null  # the same for the clean stream's predictions

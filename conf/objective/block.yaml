# Score entropy over blocks, with the next-token loss beside it.
score_entropy_weight: 1.0
next_token_weight: 1.0
scores: normalised
whole_sequence: false
min_time: 0.0
targets: tokens
denoises: null
predicts_next_token: null

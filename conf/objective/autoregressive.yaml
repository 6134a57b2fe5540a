# The baseline: the next-token loss alone.
score_entropy_weight: 0.0
next_token_weight: 1.0
scores: normalised
whole_sequence: false
min_time: 0.0
targets: tokens
denoises: null
predicts_next_token: null

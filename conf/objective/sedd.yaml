# SEDD (Lou et al., 2024): free log-scores over the whole sequence.
score_entropy_weight: 1.0
next_token_weight: 0.0
scores: free
whole_sequence: true
min_time: 0.0
targets: tokens
denoises: null
predicts_next_token: null

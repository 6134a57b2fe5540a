# Normalised scores over the whole sequence. With absorbing noise this is MDLM's loss.
score_entropy_weight: 1.0
next_token_weight: 0.0
scores: normalised
whole_sequence: true
min_time: 0.0
targets: tokens
denoises: null
predicts_next_token: null

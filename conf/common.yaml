# What training shares with the commands that generate text.
defaults:
  - quiet
  - _self_

device: auto             # auto, cpu, cuda or cuda:N
mask_token_id: null      # for an imported checkpoint that does not name its own

# Decoding; docs/sampling.md has the details. null takes the checkpoint's default, and whatever a
# training run sets here becomes that default.
sampler: null            # threshold, confidence, entropy, euler, analytic, autoregressive or verified
refinement_steps: null   # the most passes that a block may take (4)
temperature: null        # 0 is greedy (0.7)
top_p: null              # the mass of the likeliest tokens that may be drawn (0.95)
threshold: null          # sampler=threshold settles every token this sure (0.9)
revision: null           # replace a drafted token that is this much less likely than the best (0)
max_tokens: null         # in a reply (256)
block_size: null         # tokens refined together (16)

# What training shares with the commands that generate text.
defaults:
  - base
  - _self_

device: auto             # auto, cpu, cuda or cuda:N
mask_token_id: null      # the mask token, for an imported checkpoint that does not name it
attention: null          # full or block, for an imported diffusion model that does not say

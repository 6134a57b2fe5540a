# Muon for the matrices inside the layers, and AdamW at `lr` for the rest.
defaults:
  - adamw
  - _self_

name: muon
muon_lr: null            # (4/3 of lr)

# Muon for the matrices inside the layers, and AdamW at `lr` for the rest.
defaults:
  - adamw
  - _self_

name: muon
muon_lr: 4.0e-3

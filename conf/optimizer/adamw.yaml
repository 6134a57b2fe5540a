name: adamw
lr: 3.0e-3               # null falls with the size: 3e-3 at 1M parameters, 1.4e-5 at 8B
default_lr_scale: 1.0    # multiplies the rate that lr=null chooses
betas: [0.9, 0.95]
weight_decay: 0.01       # on the matrices inside the layers
warmup_steps: 50         # at most a quarter of the run
decay_share: 0.6         # the rate falls to zero over this last share of the run
clip_norm: 1.0
ema_decay: 0.99          # the average is what is validated and exported; 0 keeps none

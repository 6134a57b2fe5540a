max_steps: 1000
devices: 1               # more than one runs DDP on this machine
accumulate_grad_batches: 1
precision: 32-true       # or bf16-mixed
gradient_checkpointing: false  # true runs each layer twice, to keep less of it in memory
log_every_n_steps: 10
val_every_n_steps: 500
checkpoint_every_n_steps: 100
val_rows: 256            # the most held-out rows in one validation
val_samples: 2
enable_progress_bar: true

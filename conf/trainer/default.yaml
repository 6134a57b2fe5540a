max_steps: 1000
strategy: ddp            # how several devices share the work; choose it as trainer=NAME
devices: 1               # on each node; null is every GPU, or two CPU processes
num_nodes: 1
zero_stage: null         # for trainer=deepspeed: 1, 2 or 3
expert_parallel: 1       # for trainer=fsdp: the devices that share out a layer's experts
accumulate_grad_batches: 1
precision: 32-true       # or bf16-mixed
compile: false           # torch.compile, inside each layer
gradient_checkpointing: false  # true runs each layer twice, to keep less of it in memory
log_every_n_steps: 10
val_every_n_steps: 500
checkpoint_every_n_steps: 100
val_rows: 256            # the most held-out rows in one validation
val_monte_carlo_error: 0.02  # noise is drawn until val/bound is about this certain, in nats per token
val_samples: 2
val_questions: 100       # of `task`, if there is one
enable_progress_bar: true

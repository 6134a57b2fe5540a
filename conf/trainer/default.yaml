max_steps: 1000          # any of the next three replaces this, unless you type it as well
max_tokens: null         # of data, such as 1e9
max_flops: null          # such as 1e15
max_time: null           # spent on steps, such as 30m or 12:00:00
strategy: ddp            # how several devices share the work; choose it as trainer=NAME
devices: 1               # on each node; null is every GPU, or two CPU processes
num_nodes: 1
zero_stage: null         # for trainer=deepspeed: 1, 2 or 3
expert_parallel: 1       # for trainer=fsdp: the devices that share out a layer's experts
micro_batch_tokens: 16384  # the most tokens of data in one backward pass of one device
accumulate_grad_batches: null  # null is as few as that cap and the memory allow
precision: auto          # 32-true or bf16-mixed; auto is bf16-mixed on a GPU that has it
device_memory: null      # what the run must fit in, such as 40GB; null is the device's
timeout_minutes: 30      # how long one rank waits for another
compile: false           # torch.compile, inside each layer
gradient_checkpointing: false  # true runs each layer twice, to keep less of it in memory
log_every_n_steps: 10
val_every_n_steps: 500
checkpoint_every_n_steps: 100
keep_checkpoints: null   # keep so many of the latest, as step_N.ckpt; null keeps last.ckpt alone
val_rows: 256            # the most held-out rows in one validation
val_monte_carlo_error: 0.02  # noise is drawn until val/bound is about this certain, in nats per token
val_samples: 2
val_questions: 100       # of `task`, if there is one
enable_progress_bar: true

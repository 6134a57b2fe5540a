"""Training. No other package imports Lightning or DeepSpeed.

`run.train` is the entry point. It gets a model from `start`, rows and an objective from `parts`,
and a strategy from `strategies`, and hands Lightning the `DiffusionModule`, which takes the steps.
`length` says when they end. `sizing` fits the micro-batches to the memory that `memory` estimates.
`callbacks` log and validate between the steps, and `checkpointing` saves and resumes.
"""

# Weights & Biases, beside the CSV file.
name: wandb
project: mercury
entity: null
offline: false

"""The Lightning module and what surrounds it. No other package imports Lightning or wandb."""

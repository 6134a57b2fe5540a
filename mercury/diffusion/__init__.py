"""The mathematics: noise schedules, noise processes and the training objective."""

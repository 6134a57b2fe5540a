"""The mathematics of discrete diffusion: schedules, noise processes, the two streams and losses."""

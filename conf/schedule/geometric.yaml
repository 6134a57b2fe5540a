name: geometric
sigma_min: 1.0e-4
sigma_max: 20.0

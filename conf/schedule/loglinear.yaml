name: loglinear
eps: 1.0e-3

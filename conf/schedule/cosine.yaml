name: cosine
eps: 1.0e-3

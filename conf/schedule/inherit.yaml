# As in init_from, else log-linear.
name: null

name: power
exponent: 2.0

# Bayesian optimization with a Gaussian process that models the noise between seeds, and expects
# the defaults to be good. It also decides which trials get further seeds.
name: noisy_gp
seed: null

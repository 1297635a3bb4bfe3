# @package _global_
algo:
  sigma2: 1e-4 # The authors' code uses the paper's 0.01 as a standard deviation.

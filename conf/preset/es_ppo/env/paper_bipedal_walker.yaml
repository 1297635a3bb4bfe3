# @package _global_
algo:
  shaping: zscore # Raw returns near -100 would make steps larger than the weights.
  sigma2: 0.01 # The authors' code, which z-scores, reads the paper's 0.1 as a deviation.

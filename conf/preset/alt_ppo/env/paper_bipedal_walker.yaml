# @package _global_
algo:
  shaping: zscore # Raw returns near -100 would make updates larger than the weights.
  sigma2: 0.01 # The authors' code uses z-scores, and the paper's 0.1 as a standard deviation.

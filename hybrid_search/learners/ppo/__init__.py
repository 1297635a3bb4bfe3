"""Proximal policy optimization (Schulman et al., 2017) for every member of a population.

Start at `learner.PpoLearner`. One of its iterations passes through these modules in order:

1. `collector` collects a rollout.
2. `buffer` adds earlier rollouts, `normalization` scales observations and rewards, `critic`
   computes values, and `advantages` computes GAE advantages and returns a `batch`.
3. `optimizer` runs epochs of minibatches on the clipped surrogate `loss`, in `numba_backend` or in
   `torch_backend` (which takes a `minibatch_step` or a `sharded_step`).
4. `controllers` limits the action noise and adapts the learning rate.

`schedules` holds the warm-ups of γ and λ.
"""

"""Resumable, parallel hyperparameter sweeps on Hydra and Optuna.

`commands` turns a command line into a `SweepPlan`, and `runner` executes the plan.

- `space`: the search space.
- `scheduling`: which trial is sampled, promoted or pruned next, and the budget.
- `execution`: the dispatcher, and the local workers or Hydra launcher that run its jobs.
- `results`: the trials as stored on disk, their ranking, and the output files.

The package can be imported without torch.
"""

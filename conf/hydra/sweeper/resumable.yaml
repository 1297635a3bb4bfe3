# The settings and search-space grammar of hydra-optuna-sweeper, in a sweeper that can resume
# after being killed. docs/reference/settings.md describes each setting.
defaults:
  - sampler: grid

_target_: hybrid_search.sweep.plugins.ResumableSweeper
params: null
when: null
n_trials: null
n_jobs: null
storage: null
study_name: null
direction: null
objective: return_auc
constraints: null
check_metrics: true
objective_steps: null
holdout_seeds: null
pruner: null
timeout: null
max_env_steps: null
halving: false
rungs: [0.4]
tune: false
dry_run: false
retry_failed: false

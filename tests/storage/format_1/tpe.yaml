defaults:
  - config
  - override hydra/sweeper/sampler: tpe
  - override env: pendulum
seeds: 2
compile: false
network: {hidden: []}
stop: {max_env_steps: 60}
env: {max_episode_steps: 5}
eval: {final_episodes: 1}
hydra:
  sweeper:
    n_trials: 4
    n_jobs: 1
    holdout_seeds: 1
    sampler: {seed: 1}
    pruner: {_target_: optuna.pruners.MedianPruner, n_startup_trials: 1}
    params:
      algo: es, ppo
      optimizer.lr: tag(log, interval(1e-3, 1.0))
      env.kwargs.g: 10.0, 2.5

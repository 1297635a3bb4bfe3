# How Hydra launches runs and sweeps. Nothing here changes a run's results.
defaults:
  - _self_
  - override hydra/sweeper: resumable
  - override hydra/help: hybrid_search
  # Otherwise Hydra would write its log into a directory before the run has validated it.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S_%f}
  sweep:
    # Derived from the command, so that running the same command again resumes the sweep.
    dir: multirun/${sweep_name:${hydra.job.config_name},${hydra.overrides.task}}
    # For other sweepers, where a job number can mean a different configuration in each launch.
    subdir: ${hydra.job.num}_${job_name:${hydra.overrides.task}}

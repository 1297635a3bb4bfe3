# One Slurm job per run. Add your partition and account: hydra.launcher.partition=NAME.
defaults:
  - submitit_slurm
  - _self_

timeout_min: 240
cpus_per_task: 1
mem_gb: 2
# A job that times out or is pre-empted saves a checkpoint, is requeued, and resumes.
signal_delay_s: 60
max_num_timeout: 20

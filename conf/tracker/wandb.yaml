name: wandb # WANDB_MODE=offline keeps everything on this machine.

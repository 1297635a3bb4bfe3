name: tensorboard # View with: tensorboard --logdir outputs

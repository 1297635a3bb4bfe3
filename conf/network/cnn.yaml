# A convolutional encoder for each image, shared by the actor and the critic.
# It replaces `mlp` as the default if the observation contains images.
defaults:
  - mlp
  - _self_

hidden: [64]
activation: relu
convolutions: auto
encoder_dim: 128
critic_bias: from_rewards
channel_axis: auto
input_scaling: per_channel

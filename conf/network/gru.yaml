# A GRU, shared by the actor and the critic. Images pass through convolutions first.
defaults:
  - mlp
  - _self_

hidden: [64]
activation: relu
convolutions: auto
encoder_dim: 64
gru_hidden_size: 64
bptt_length: 32
critic_bias: from_rewards
channel_axis: auto
input_scaling: per_channel

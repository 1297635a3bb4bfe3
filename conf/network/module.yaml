# Your own torch.nn.Module encodes observations as features; see docs/guides/networks.md.
defaults:
  - mlp
  - _self_

target: ???
hidden: []
critic_bias: from_rewards
channel_axis: auto
input_scaling: raw
bptt_length: 32 # Used only with gru_hidden_size.

"""A custom network: hybrid-search train env=pendulum network.target=residual:Net"""

from torch import nn


class Net(nn.Module):
    def __init__(self, observation_space, width=64):
        super().__init__()
        self.input_layer = nn.Linear(observation_space.shape[0], width)
        self.residual_block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh())

    def forward(self, observation):
        features = self.input_layer(observation).tanh()
        return features + self.residual_block(features)

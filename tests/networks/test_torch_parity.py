"""Compares PPO's update of CNN and GRU networks with plain `torch.nn`, and with the rollout."""

from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import compose_settings, create_context_from_settings
from torch import distributions, nn

from hybrid_search.learners.ppo import sharded_step
from hybrid_search.learners.ppo.batch import Batch, ImageBuffer
from hybrid_search.learners.ppo.learner import PpoLearner
from hybrid_search.learners.ppo.loss import ppo_loss
from hybrid_search.learners.ppo.optimizer import compute_sequence_indices
from hybrid_search.networks.torch_network import NetworkInput, get_layer_weights

ENV_COUNT = 3
HORIZON = 10
GAMMA = 0.9
BASE_OVERRIDES = [
    "algo=ppo",
    f"algo.horizon={HORIZON}",
    f"algo.num_envs={ENV_COUNT}",
    "network.hidden=[]",
    "workers=1",
]
MIXED_SPACES_ENV = "env.id=rich_envs:CompositeSpaces-v0"

# The actions of `CompositeSpaces`: three categorical ones, and then the continuous ones.
CATEGORY_SIZES = [3, 2, 2]


class ReferenceNetwork(nn.Module):
    """One member's network for `CompositeSpaces`, in `torch.nn` layers. It takes one sequence."""

    def __init__(self, architecture, params):
        super().__init__()
        layout = architecture.layout
        self.initial_params = params
        self.tensors_by_layer = {}
        self.encoders = nn.ModuleList(map(self.create_encoder, layout.encoders))
        self.actor = self.create_linear(layout.actor[0])
        self.critic = self.create_linear(layout.critic[0])
        self.log_std = nn.Parameter(params[architecture.log_std_slice].clone())
        self.tensors_by_layer[layout.log_std] = torch.zeros(0, 0), self.log_std
        self.gru = None
        if layout.gru:
            input_layer, hidden_layer = layout.gru
            self.gru = nn.GRU(input_layer.input_size, architecture.gru_hidden_size)
            self.load_layer(input_layer, self.gru.weight_ih_l0, self.gru.bias_ih_l0)
            self.load_layer(hidden_layer, self.gru.weight_hh_l0, self.gru.bias_hh_l0)

    def load_layer(self, layer, weight, bias):
        """Copy a layer from the flat parameters, and keep the tensors for `flatten_params`."""
        rows = self.initial_params[layer.offset : layer.end].view(-1, layer.output_size)
        weight = weight.detach()
        if weight.ndim == 4:
            weight = weight.permute(0, 2, 3, 1)  # The flat layout has channels last.
        weight.copy_(rows[:-1].T.reshape(weight.shape))
        bias.detach().copy_(rows[-1])
        self.tensors_by_layer[layer] = weight, bias

    def create_linear(self, layer):
        linear = nn.Linear(layer.input_size, layer.output_size)
        self.load_layer(layer, linear.weight, linear.bias)
        return linear

    def create_encoder(self, encoder):
        modules = []
        for convolution in encoder.convolutions:
            layer = convolution.layer
            input_channel_count = layer.input_size // convolution.kernel_size**2
            conv = nn.Conv2d(
                input_channel_count, layer.output_size, convolution.kernel_size, convolution.stride
            )
            self.load_layer(layer, conv.weight, conv.bias)
            modules += [conv, nn.ReLU()]
        return nn.ModuleList([nn.Sequential(*modules), self.create_linear(encoder.dense)])

    def flatten_params(self):
        flat_tensors = []
        for layer in sorted(self.tensors_by_layer):
            weight, bias = self.tensors_by_layer[layer]
            flat_tensors += [weight.flatten(1).T.flatten(), bias]
        return torch.cat(flat_tensors).detach()

    def encode_steps(self, steps, images):
        *image_encoders, (_, feature_dense) = self.encoders
        encodings = []
        for (convolutions, dense), image in zip(image_encoders, images, strict=True):
            channels_last = convolutions(image).permute(0, 2, 3, 1)
            encodings.append(dense(channels_last.flatten(1)).relu())
        encodings.append(feature_dense(steps.features).relu())
        return torch.cat(encodings, 1)

    def run_gru(self, steps, features):
        """Run each episode separately. Only the first continues from a stored hidden state."""
        episode_starts = [
            step for step in range(1, len(features)) if not steps.episode_continues[step]
        ]
        hidden_state = steps.hidden_state[:1]
        outputs = []
        for episode_features in features.tensor_split(episode_starts):
            episode_outputs, _ = self.gru(episode_features, hidden_state)
            outputs.append(episode_outputs)
            hidden_state = torch.zeros_like(hidden_state)
        return torch.cat(outputs)

    def forward(self, steps, images):
        features = self.encode_steps(steps, images)
        if self.gru:
            features = self.run_gru(steps, features)
        dist_params = self.actor(features)
        logit_count = sum(CATEGORY_SIZES)
        logits = dist_params[:, :logit_count].masked_fill(steps.masks == 0, -torch.inf)
        gaussian = distributions.Normal(dist_params[:, logit_count:], self.log_std.exp())
        log_prob = gaussian.log_prob(steps.actions[:, len(CATEGORY_SIZES) :]).sum(1)
        entropy = gaussian.entropy().sum(1)
        for index, action_logits in enumerate(logits.split(CATEGORY_SIZES, 1)):
            categorical = distributions.Categorical(logits=action_logits)
            log_prob = log_prob + categorical.log_prob(steps.actions[:, index])
            entropy = entropy + categorical.entropy()
        return log_prob, entropy, self.critic(features)[:, 0]


def compute_reference_losses(model, algo, steps, image_buffer):
    """Return PPO's loss for each step of one sequence."""
    # The last three columns belong to the camera's two channels and to the map.
    camera_mean, camera_inv_std = image_buffer.scaling[:, -3:-1, None, None]
    map_mean, map_inv_std = image_buffer.scaling[:, -1]
    pixels = image_buffer.pixels[steps.image_index.long()].float()
    camera_pixels, map_pixels = pixels.split([7 * 6 * 2, 5 * 5], 1)
    camera = (camera_pixels.view(-1, 7, 6, 2).permute(0, 3, 1, 2) - camera_mean) * camera_inv_std
    map_image = (map_pixels.view(-1, 1, 5, 5) - map_mean) * map_inv_std
    log_prob, entropy, value = model(steps, [camera, map_image])
    ratio = (log_prob - steps.log_probability).exp()
    clipped_ratio = ratio.clamp(1 - algo.clip, 1 + algo.clip)
    policy_loss = -torch.min(ratio * steps.advantages, clipped_ratio * steps.advantages)
    value_loss = (value - steps.returns) ** 2
    return policy_loss + algo.value_coef * value_loss - algo.entropy_coef * entropy


def run_reference_update(architecture, settings, params, sequences, image_buffer, permutations):
    """Return one member's parameters after an epoch of SGD for each permutation of `sequences`."""
    model = ReferenceNetwork(architecture, params)
    optimizer = torch.optim.SGD(
        model.parameters(), settings.optimizer.lr, settings.optimizer.momentum
    )
    sequences_per_batch = settings.algo.batch_size // sequences.shape[1]
    for permutation in permutations:
        for batch_indices in torch.tensor(permutation).split(sequences_per_batch):
            losses = [
                compute_reference_losses(
                    model, settings.algo, Batch.from_packed(architecture, sequence), image_buffer
                )
                for sequence in sequences[batch_indices]
            ]
            optimizer.zero_grad()
            torch.cat(losses).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), settings.algo.max_grad_norm)
            optimizer.step()
    return model.flatten_params()


def create_random_learner(context, settings, *, member_count, bptt_length, loss=ppo_loss):
    learner = PpoLearner(
        context,
        settings.algo,
        settings.optimizer,
        member_count=member_count,
        use_kernel=False,
        bptt_length=bptt_length,
        loss=loss,
    )
    torch.manual_seed(0)
    learner.parameters.copy_(0.2 * torch.randn_like(learner.parameters))
    return learner


def collect_training_data(context, learner):
    context.begin_iteration(0)
    learner.begin_iteration()
    return learner.compute_advantages(learner.collect_rollout(GAMMA), GAMMA)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("bptt_length", [1, 4])
def test_update_matches_torch_nn(bptt_length, is_sharded, device, monkeypatch):
    if is_sharded:
        monkeypatch.setattr(sharded_step, "MIN_SHARD_MULTIPLICATIONS", 4)
        monkeypatch.setattr(sharded_step, "MIN_SHARD_SIZE", 4)
        monkeypatch.setattr(sharded_step, "GRADIENT_BLOCK_SIZE", 100)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    member_count = 2
    epoch_count = 2
    network = ["network=gru", "network.gru_hidden_size=6"] if bptt_length > 1 else ["network=cnn"]
    settings = compose_settings(
        *BASE_OVERRIDES,
        MIXED_SPACES_ENV,
        *network,
        "network.encoder_dim=5",
        "network.convolutions=[[9,3,2],[8,2,1]]",
        "optimizer=sgd",  # Adam would hide a gradient of the wrong magnitude.
        "optimizer.lr=0.1",
        "optimizer.momentum=0.5",
        f"algo.epochs={epoch_count}",
        "algo.batch_size=16",
        "algo.entropy_coef=0.1",
        f"device={device}",
    )
    with closing(create_context_from_settings(settings)) as context:
        learner = create_random_learner(
            context, settings, member_count=member_count, bptt_length=bptt_length
        )
        assert (sharded_step.get_shard_count(learner.optimizer.minibatch_step) > 1) == is_sharded
        initial_params = learner.parameters.cpu().clone()
        # The second rollout has observation statistics, and starts in the middle of episodes.
        collect_training_data(context, learner)
        data = collect_training_data(context, learner)
        learner.optimizer.update(
            data.packed_batch, data.images, settings.optimizer.lr, np.random.default_rng(0)
        )

    architecture = context.architecture
    packed_batch = data.packed_batch.cpu()
    assert 0 < Batch.from_packed(architecture, packed_batch).episode_continues.mean() < 1
    image_buffer = ImageBuffer(data.images.pixels.cpu(), data.images.scaling.cpu())
    sequence_indices = torch.from_numpy(compute_sequence_indices(ENV_COUNT, HORIZON, bptt_length))
    rng = np.random.default_rng(0)
    unshuffled = np.tile(np.arange(len(sequence_indices)), (member_count, 1))
    permutations = np.stack([rng.permuted(unshuffled, axis=1) for _ in range(epoch_count)], 1)
    for member, params in enumerate(initial_params):
        sequences = packed_batch[member][sequence_indices]
        expected_params = run_reference_update(
            architecture, settings, params, sequences, image_buffer, permutations[member]
        )
        assert (expected_params - params).abs().max() > 1e-2
        actual_params = learner.parameters[member].cpu()
        torch.testing.assert_close(actual_params, expected_params, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "network_overrides",
    [
        ["network=gru", "network.squash=true"],
        ["network=module", "network.target=modules:ForEverything", "network.gru_hidden_size=5"],
    ],
)
def test_update_recomputes_the_log_probs_and_values_of_the_rollout(network_overrides):
    """The hidden state must therefore agree across rollouts, terminations and truncations."""
    errors = []

    def record_errors(batch, output, settings):
        errors.append(torch.cat([output.ratio - 1, output.value - batch.values]).detach())
        return 0 * output.ratio

    settings = compose_settings(*BASE_OVERRIDES, MIXED_SPACES_ENV, *network_overrides)
    with closing(create_context_from_settings(settings)) as context:
        learner = create_random_learner(
            context, settings, member_count=2, bptt_length=4, loss=record_errors
        )
        errors.clear()  # The constructor calls the loss on placeholder data.
        for _ in range(3):
            data = collect_training_data(context, learner)
            learner.optimizer.update(data.packed_batch, data.images, lr=0.0, rng=context.rng.numpy)

    batch = Batch.from_packed(context.architecture, data.packed_batch)
    assert batch.hidden_state[:, 0].any()
    assert not batch.hidden_state[batch.episode_continues == 0].any()
    assert torch.cat(errors, 1).abs().max() < 1e-4


def test_truncation_bootstraps_from_the_final_observation_and_hidden_state():
    settings = compose_settings(
        *BASE_OVERRIDES,
        "env.id=rich_envs:CueRecall-v0",
        "env.max_episode_steps=2",
        "network=gru",
        "algo.normalize_observations=false",
        "algo.normalize_rewards=false",
    )
    with closing(create_context_from_settings(settings)) as context:
        learner = create_random_learner(context, settings, member_count=1, bptt_length=1)
        data = collect_training_data(context, learner)

    # Every second step is truncated. Its observation, its reward and the final observation are 0.
    batch = Batch.from_packed(context.architecture, data.packed_batch)
    weights = get_layer_weights(context.architecture, learner.parameters)
    zero_features = torch.zeros(1, ENV_COUNT * HORIZON // 2, 2)
    last_step_input = NetworkInput(zero_features, (), batch.hidden_state[:, 1::2])
    final_hidden_state = context.network.compute_trunk(weights, last_step_input)
    final_input = NetworkInput(zero_features, (), final_hidden_state)
    final_values = context.network.compute_values(weights, final_input)
    assert final_values.std() > 1e-3
    torch.testing.assert_close(batch.returns[:, 1::2], GAMMA * final_values)

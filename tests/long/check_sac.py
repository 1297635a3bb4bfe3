"""`make test-envs`: SAC's updates equal Stable-Baselines3's on the same batches and noise."""

from contextlib import closing

import pytest
import torch
from helpers import compose_settings, create_context_from_settings, create_operators
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from hybrid_search.learners.sac.critic import CriticLayout, split_critic_params
from hybrid_search.networks.torch_network import get_layer_weights

ENV_ID = "Hopper-v5"
UPDATE_COUNT = 20


def pair_parameters(model, architecture, critic_layout, state):
    """Yield each of the model's parameters with a view of the same one in `state`."""
    weights = get_layer_weights(architecture, state.actor.params)
    layout = architecture.layout
    actor_modules = [*model.actor.latent_pi[::2], model.actor.mu, model.actor.log_std]
    for module, layer in zip(actor_modules, [*layout.actor, layout.log_std], strict=True):
        yield module.weight, weights[layer].weight[0].T
        yield module.bias, weights[layer].bias[0, 0]
    critic_pairs = [
        (model.critic, state.critics.params),
        (model.critic_target, state.target_critics),
    ]
    for critics, params in critic_pairs:
        layers = split_critic_params(critic_layout, params)
        for critic_index, network in enumerate(critics.q_networks):
            for module, (weight, bias) in zip(network[::2], layers, strict=True):
                yield module.weight, weight[critic_index].T
                yield module.bias, bias[critic_index, 0]
    yield model.log_ent_coef, state.log_temperature.params[0]


def replay_updates(model, inputs, monkeypatch):
    """Run the model's `train` on the batches and the noise of `inputs`."""
    transitions = [torch.from_numpy(array.copy()) for array in inputs.transitions]
    for index, (features, _, actions, rewards, discounts, next_features, _) in enumerate(
        zip(*transitions, strict=True)
    ):
        dones = (discounts == 0).float()[:, None]
        batch = ReplayBufferSamples(features, actions, next_features, dones, rewards[:, None])
        noise = map(torch.from_numpy, [inputs.action_noise[index], inputs.next_action_noise[index]])
        monkeypatch.setattr(model.replay_buffer, "sample", lambda *_, batch=batch, **__: batch)
        monkeypatch.setattr(
            "torch.distributions.normal._standard_normal", lambda *_, noise=noise, **__: next(noise)
        )
        model.train(gradient_steps=1, batch_size=len(features))


@pytest.mark.parametrize("backend_override", ["compile=false", "compile=true"])
def test_classic_preset_updates_as_stable_baselines_defaults_do(backend_override, monkeypatch):
    overrides = ["algo=sac", "preset=classic", f"env.id={ENV_ID}", "workers=1", backend_override]
    settings = compose_settings(*overrides)
    model = SAC("MlpPolicy", ENV_ID, device="cpu")
    model.set_logger(Logger(None, []))
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        learner = operators.create_sac_learner(settings.algo)
        state = learner.optimizer.state
        params = learner.train(operators.initial_parameters(), settings.algo.learning_starts)
        critic_layout = CriticLayout.from_settings(settings.algo, context.architecture)
        pairs = list(pair_parameters(model, context.architecture, critic_layout, state))
        initial_values = [ours.clone() for _, ours in pairs]
        for theirs, ours in pairs:
            theirs.data.copy_(ours)

        backend = learner.optimizer._backend
        run_updates = backend.run_updates

        def run_updates_in_both_libraries(inputs):
            replay_updates(model, inputs, monkeypatch)
            return run_updates(inputs)

        monkeypatch.setattr(backend, "run_updates", run_updates_in_both_libraries)
        learner.train(params, UPDATE_COUNT)

    assert learner.optimizer.update_count == model._n_updates == UPDATE_COUNT
    for (theirs, ours), initial_value in zip(pairs, initial_values, strict=True):
        change = (theirs.detach() - initial_value).norm()
        assert (theirs.detach() - ours).norm() < 0.01 * change

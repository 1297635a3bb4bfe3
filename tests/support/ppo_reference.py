"""A plain PPO update for one member, written with `torch.nn`, and builders for the real one."""

from contextlib import closing, contextmanager

import torch
from helpers import compose_settings, create_context_from_settings, create_operators
from torch import distributions, nn

from hybrid_search.learners.ppo.loss import ppo_loss
from hybrid_search.learners.ppo.optimizer import PpoOptimizer
from hybrid_search.networks.torch_network import TorchNetwork
from hybrid_search.runtime.thread_pool import ThreadPool

MAX_UNPENALIZED_MEAN = 1.1


@contextmanager
def open_optimizer(
    architecture, settings, parameters, *, use_kernel, thread_count=1, loss=ppo_loss
):
    """Yield a `PpoOptimizer` that holds a copy of `parameters`."""
    with closing(ThreadPool(thread_count)) as thread_pool:
        optimizer = PpoOptimizer(
            TorchNetwork(architecture),
            settings.algo,
            settings.optimizer,
            member_count=len(parameters),
            device=torch.device(settings.device),
            use_kernel=use_kernel,
            thread_pool=thread_pool,
            loss=loss,
        )
        optimizer.parameters.copy_(parameters)
        yield optimizer


@contextmanager
def open_learner(*overrides, member_count=1, loss=ppo_loss):
    """Yield the `PpoLearner` of a run with `overrides`, and that run's context."""
    settings = compose_settings("workers=1", *overrides)
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        yield operators.refiner(settings.algo, member_count, loss), context


def create_linear_layer(layer, parameters):
    module = nn.Linear(layer.input_size, layer.output_size)
    rows = parameters[layer.offset : layer.end].view(layer.input_size + 1, layer.output_size)
    module.weight.data = rows[:-1].T.clone()
    module.bias.data = rows[-1].clone()
    return module


def flatten_layers(modules):
    return [tensor for module in modules for tensor in (module.weight.T.flatten(), module.bias)]


class ReferenceNetwork(nn.Module):
    """An MLP actor and critic with one kind of action, from a `[P]` parameter vector."""

    def __init__(self, architecture, parameters):
        super().__init__()
        self.architecture = architecture
        layout = architecture.layout
        self.actor = nn.ModuleList(create_linear_layer(layer, parameters) for layer in layout.actor)
        self.log_std = nn.Parameter(parameters[architecture.log_std_slice].clone())
        self.critic = nn.ModuleList(
            create_linear_layer(layer, parameters) for layer in layout.critic
        )

    def flatten_params(self):
        tensors = [*flatten_layers(self.actor), self.log_std, *flatten_layers(self.critic)]
        return torch.cat(tensors).detach()

    def apply_layers(self, modules, features):
        for module in modules[:-1]:
            activation = self.architecture.activation
            if module in self.critic and self.architecture.critic_activation:
                activation = self.architecture.critic_activation
            features = getattr(nn.functional, activation)(module(features))
        return modules[-1](features)

    def compute_dist_params(self, features):
        outputs = self.apply_layers(list(self.actor), features)
        if self.architecture.action.continuous_dim and self.architecture.squash:
            return outputs.tanh()
        return outputs

    def compute_values(self, features):
        modules = [*self.actor[: self.architecture.tied_layers], *self.critic]
        return self.apply_layers(modules, features)[:, 0]

    def evaluate_actions(self, features, actions):
        """Return the log-probability and the entropy for each row."""
        layout = self.architecture.action
        dist_params = self.compute_dist_params(features)
        if layout.category_sizes:
            log_prob = 0
            entropy = 0
            for index, logits in enumerate(dist_params.split(layout.category_sizes, 1)):
                categorical = distributions.Categorical(logits=logits)
                log_prob = log_prob + categorical.log_prob(actions[:, index])
                entropy = entropy + categorical.entropy()
            return log_prob, entropy
        if layout.continuous_dim:
            policy = distributions.Normal(dist_params, self.log_std.exp())
        else:
            policy = distributions.Bernoulli(logits=dist_params)
        return policy.log_prob(actions).sum(1), policy.entropy().sum(1)


def create_torch_optimizer(parameters, settings):
    if settings.name == "adam":
        betas = (settings.beta1, settings.beta2)
        return torch.optim.Adam(parameters, settings.lr, betas, settings.eps)
    if settings.name == "rmsprop":
        return torch.optim.RMSprop(parameters, settings.lr, settings.alpha, settings.eps)
    return torch.optim.SGD(parameters, settings.lr, settings.momentum)


def compute_reference_loss(network, minibatch, algo):
    log_prob, entropy = network.evaluate_actions(minibatch.features, minibatch.actions)
    ratio = (log_prob - minibatch.log_probability).exp()
    clipped_ratio = ratio.clamp(1 - algo.clip, 1 + algo.clip)
    loss = -torch.min(ratio * minibatch.advantages, clipped_ratio * minibatch.advantages).mean()
    value_errors = network.compute_values(minibatch.features) - minibatch.returns
    loss += algo.value_coef * value_errors.pow(2).mean()
    loss -= algo.entropy_coef * entropy.mean()
    layout = network.architecture.action
    if algo.bound_coef and layout.continuous_dim:
        means = network.compute_dist_params(minibatch.features)
        excess = means - means.clamp(-MAX_UNPENALIZED_MEAN, MAX_UNPENALIZED_MEAN)
        excess = excess.index_fill(1, torch.tensor(layout.unbounded_indices, dtype=torch.long), 0)
        loss += algo.bound_coef * excess.pow(2).sum(1).mean()
    return loss


def run_reference_update(architecture, settings, parameters, batch, permutations):
    """Return one member's `[P]` parameters after an epoch for each row of `permutations`."""
    network = ReferenceNetwork(architecture, parameters)
    optimizer = create_torch_optimizer(network.parameters(), settings.optimizer)
    for permutation in permutations:
        for indices in torch.from_numpy(permutation).split(settings.algo.batch_size):
            minibatch = batch._make(field[indices] for field in batch)
            optimizer.zero_grad()
            compute_reference_loss(network, minibatch, settings.algo).backward()
            if settings.algo.max_grad_norm:
                nn.utils.clip_grad_norm_(network.parameters(), settings.algo.max_grad_norm)
            optimizer.step()
    return network.flatten_params()

"""evosax's ES on gymnax's CartPole or Pendulum at the paper's settings, compiled as one loop.

Usage: evosax_es.py ENV POPULATION WARM_UP ITERATIONS

It does less work than evosax's own GymnaxProblem: it has no autoreset, stores no trajectories,
exits once every episode has ended, and runs the evaluation episode in the population's batch.
"""

import json
import sys
import time
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import optax
from evosax.algorithms import Open_ES
from evosax.core.fitness_shaping import identity_fitness_shaping_fn

MAX_EPISODE_STEPS = 200
HIDDEN_SIZE = 100

env_id = sys.argv[1]
population_size, warmup_iterations, iterations = map(int, sys.argv[2:])
# The last member of a batch is the mean, whose episode is the evaluation.
member_count = population_size + 1

env, env_params = gymnax.make(env_id)
observation_size = env.observation_space(env_params).shape[0]
env_params = env_params.replace(max_steps_in_episode=MAX_EPISODE_STEPS)


def sample_uniform(seed, shape, bound):
    """Sample initial weights between `-bound` and `bound`."""
    return jax.random.uniform(jax.random.key(seed), shape, minval=-bound, maxval=bound)


initial_params = {
    "w1": sample_uniform(0, (observation_size, HIDDEN_SIZE), bound=0.5),
    "b1": sample_uniform(1, (HIDDEN_SIZE,), bound=0.5),
    "w2": sample_uniform(2, (HIDDEN_SIZE,), bound=0.1),
    "b2": sample_uniform(3, (), bound=0.1),
}
strategy = Open_ES(
    population_size,
    initial_params,
    use_antithetic_sampling=False,
    optimizer=optax.sgd(1e-3),
    std_schedule=optax.constant_schedule(0.1**0.5),
    fitness_shaping_fn=identity_fitness_shaping_fn,
)


class EpisodeBatch(NamedTuple):
    """The state of one episode for each member."""

    observations: jax.Array
    env_states: Any
    is_running: jax.Array
    lengths: jax.Array
    returns: jax.Array


def step_member(params, key, observation, env_state):
    """Compute one member's action, and step its env."""
    hidden = jax.nn.relu((observation[:, None] * params["w1"]).sum(0) + params["b1"])
    output = (hidden * params["w2"]).sum() + params["b2"]
    action = 2 * jnp.tanh(output) if env_id == "Pendulum-v1" else (output > 0).astype(jnp.int32)
    observation, env_state, reward, done, *_ = env.step_env(key, env_state, action, env_params)
    return observation, env_state, reward, done


def run_episodes(members, key):
    """Run one episode for each member, and return the final `EpisodeBatch`."""
    keys = jax.random.split(key, member_count)

    def step_batch(batch):
        observations, env_states, rewards, done = jax.vmap(step_member)(
            members, keys, batch.observations, batch.env_states
        )
        return EpisodeBatch(
            observations,
            env_states,
            is_running=batch.is_running & ~done,
            lengths=batch.lengths + batch.is_running,
            returns=batch.returns + batch.is_running * rewards,
        )

    observations, env_states = jax.vmap(env.reset_env, (0, None))(keys, env_params)
    initial_batch = EpisodeBatch(
        observations,
        env_states,
        is_running=jnp.ones(member_count, bool),
        lengths=jnp.zeros(member_count),
        returns=jnp.zeros(member_count),
    )
    return jax.lax.while_loop(lambda batch: batch.is_running.any(), step_batch, initial_batch)


def run_iteration(state, key):
    """Run one generation. Its outputs are its training steps and its evaluation return."""
    ask_key, episode_key, tell_key = jax.random.split(key, 3)
    population, state = strategy.ask(ask_key, state, strategy.default_params)
    members = jax.tree.map(
        lambda candidates, mean: jnp.concatenate([candidates, mean[None]]),
        population,
        strategy.get_mean(state),
    )
    episodes = run_episodes(members, episode_key)
    costs = -episodes.returns[:-1]
    state, _ = strategy.tell(tell_key, population, costs, state, strategy.default_params)
    return state, (episodes.lengths[:-1].sum(), episodes.returns[-1])


@jax.jit
def run_iterations(state, keys):
    """Run one generation for each key."""
    return jax.lax.scan(run_iteration, state, keys)


all_keys = jax.random.split(jax.random.key(9), iterations)
initial_state = strategy.init(jax.random.key(8), initial_params, strategy.default_params)
warm_state, _ = run_iterations(initial_state, all_keys[:warmup_iterations])
timed_keys = all_keys[warmup_iterations:]
run_compiled = run_iterations.lower(jax.block_until_ready(warm_state), timed_keys).compile()

start_time = time.perf_counter()
_, (step_counts, _) = jax.block_until_ready(run_compiled(warm_state, timed_keys))
seconds = time.perf_counter() - start_time

step_count = sum(step_counts.tolist())
max_step_count = len(timed_keys) * population_size * MAX_EPISODE_STEPS
print(json.dumps({"rate": step_count / seconds, "running_fraction": step_count / max_step_count}))

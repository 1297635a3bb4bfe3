"""Rejax's PPO at the paper's CartPole settings, with one evaluation episode per iteration.

Usage: rejax_ppo.py steady|threads|vmap ITERATIONS ENV

`steady` trains one seed. `threads` and `vmap` train five, and end each with a final evaluation.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnax
import jax
from rejax import PPO
from rejax.evaluate import evaluate

HORIZON = 256
MAX_EPISODE_STEPS = 200
FINAL_EPISODES = 100

mode = sys.argv[1]
iterations = int(sys.argv[2])
env_id = sys.argv[3]

# With asynchronous dispatch, the threads would not run in parallel.
jax.config.update("jax_cpu_enable_async_dispatch", False)
env, env_params = gymnax.make(env_id)
env_params = env_params.replace(max_steps_in_episode=MAX_EPISODE_STEPS)


def evaluate_policy(algorithm, state, key, episode_count=1):
    """Return the mean return of `episode_count` episodes."""
    select_action = algorithm.make_act(state)
    _, returns = evaluate(select_action, key, env, env_params, episode_count, MAX_EPISODE_STEPS)
    return returns.mean()


ppo = PPO.create(
    env=env,
    env_params=env_params,
    agent_kwargs={"hidden_layer_sizes": (100, 100), "activation": "relu"},
    num_envs=1,
    num_steps=HORIZON,
    num_epochs=3,
    num_minibatches=8,
    learning_rate=1e-4,
    gae_lambda=1.0,
    ent_coef=0.0,
    vf_coef=1.0,
    total_timesteps=HORIZON * iterations,
    eval_freq=HORIZON,
    skip_initial_evaluation=True,
).replace(eval_callback=evaluate_policy)


def train_seed(key):
    """Train one seed, and return its learning curve and its final return."""
    state, learning_curve = ppo.train(key)
    if mode == "steady":
        return learning_curve, None
    return learning_curve, evaluate_policy(ppo, state, key, FINAL_EPISODES)


seed_count = 1 if mode == "steady" else 5
keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
if mode == "vmap":
    train_function = jax.vmap(train_seed)
    call_arguments = [keys]
else:
    train_function = train_seed
    call_arguments = list(keys)
train_compiled = jax.jit(train_function).lower(call_arguments[0]).compile()

start_time = time.perf_counter()
with ThreadPoolExecutor(2) as executor:
    jax.block_until_ready(list(executor.map(train_compiled, call_arguments)))
seconds = time.perf_counter() - start_time
print(json.dumps({"rate": seed_count * HORIZON * iterations / seconds}))

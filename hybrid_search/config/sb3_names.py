"""The equivalents of Stable-Baselines3's and RL Zoo's names, for error messages."""

from typing import NamedTuple

from hybrid_search.errors import ConfigError


class Equivalent(NamedTuple):
    """What replaces a name of Stable-Baselines3.

    Attributes:
        key: The dotted key or the group to use instead, or None if there is none.
        note: A sentence on how the two differ.
    """

    key: str | None
    note: str = ""


_NO_SDE = Equivalent(None, "There is no gSDE: exploration noise is drawn anew at every step.")
_NO_BUFFER_CLASS = Equivalent(None, "The rollout buffer cannot be replaced.")
SB3_EQUIVALENTS = {
    # The arguments of `PPO`
    "policy": Equivalent("network", "Images and Dict observations are detected automatically."),
    "learning_rate": Equivalent("optimizer.lr", "optimizer.schedule=null keeps it constant."),
    "n_steps": Equivalent("algo.horizon", "In SAC it is algo.n_step."),
    "batch_size": Equivalent("algo.batch_size"),
    "n_epochs": Equivalent("algo.epochs"),
    "gamma": Equivalent("algo.gamma"),
    "gae_lambda": Equivalent("algo.gae_lambda"),
    "clip_range": Equivalent("algo.clip"),
    "clip_range_vf": Equivalent(None, "The value loss is not clipped, unless your own loss does."),
    "normalize_advantage": Equivalent(None, "Advantages are always standardized per rollout."),
    "ent_coef": Equivalent("algo.entropy_coef"),
    "vf_coef": Equivalent("algo.value_coef"),
    "max_grad_norm": Equivalent("algo.max_grad_norm"),
    "use_sde": _NO_SDE,
    "sde_sample_freq": _NO_SDE,
    "rollout_buffer_class": _NO_BUFFER_CLASS,
    "rollout_buffer_kwargs": _NO_BUFFER_CLASS,
    "target_kl": Equivalent(
        "algo.max_clip_fraction",
        "It limits the fraction of clipped ratios, such as 0.2, and not the KL divergence. It "
        "lowers the learning rate instead of ending an update early.",
    ),
    "stats_window_size": Equivalent(None, "metrics.jsonl has the unsmoothed mean per iteration."),
    "tensorboard_log": Equivalent("tracker=tensorboard", "It writes into the run directory."),
    "policy_kwargs": Equivalent("network", "Its settings include network.hidden and network.init."),
    "verbose": Equivalent(None, "Progress is printed unless train() gets quiet=True."),
    "seed": Equivalent("seed"),
    "device": Equivalent("device"),
    # The further arguments of `SAC`
    "train_freq": Equivalent("algo.horizon"),
    "gradient_steps": Equivalent("algo.updates_per_step", "Divide it by train_freq × n_envs."),
    "target_entropy": Equivalent("algo.target_entropy_per_action", "Divide it by the action size."),
    # `policy_kwargs`
    "net_arch": Equivalent("network.hidden"),
    "activation_fn": Equivalent("network.activation"),
    "ortho_init": Equivalent("network.init"),
    "log_std_init": Equivalent("network.initial_std", "It takes the value, not its logarithm."),
    "features_extractor_class": Equivalent("network.target"),
    "features_extractor_kwargs": Equivalent("network.kwargs"),
    "optimizer_class": Equivalent("optimizer", "Its choices are adam, sgd and rmsprop."),
    # `learn`, `EvalCallback`, `VecNormalize` and RL Zoo
    "total_timesteps": Equivalent("stop.max_env_steps"),
    "n_timesteps": Equivalent("stop.max_env_steps"),
    "n_envs": Equivalent("algo.num_envs"),
    "n_eval_episodes": Equivalent("eval.episodes"),
    "eval_freq": Equivalent("eval.every_steps", "It counts the steps of all parallel envs."),
    "normalize": Equivalent("algo.normalize_observations", "Also set algo.normalize_rewards."),
    "norm_obs": Equivalent("algo.normalize_observations"),
    "norm_reward": Equivalent("algo.normalize_rewards"),
    "env_kwargs": Equivalent("env.kwargs"),
    "env_wrapper": Equivalent("env.wrappers"),
}


def check_not_sb3_name(key: str) -> None:
    """Raise a `ConfigError` with the equivalent if `key`, without `algo.`, is a name of SB3's."""
    names = key.removeprefix("algo.").split(".")
    # The keys below a name are its arguments, of which only those of `policy_kwargs` are known.
    is_policy_argument = names[0] == "policy_kwargs" and names[1:] and names[1] in SB3_EQUIVALENTS
    name = names[1] if is_policy_argument else names[0]
    if message := describe_sb3_name(key, name):
        raise ConfigError(message)


def describe_sb3_name(key: str, name: str) -> str | None:
    """Return the error message for `key` if it stands for SB3's `name` and is not our own key."""
    equivalent = SB3_EQUIVALENTS.get(name)
    if equivalent is None or equivalent.key == key:
        return None
    advice = f"Use {equivalent.key}." if equivalent.key else "It has no equivalent, so remove it."
    return f"{key} is Stable-Baselines3's name for a setting. {advice} {equivalent.note}".rstrip()

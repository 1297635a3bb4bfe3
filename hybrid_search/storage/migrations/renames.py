"""The names that format 3 changed, for migrating stored data and for rejecting outdated input."""

from typing import NamedTuple

from hybrid_search.errors import ConfigError


class Rename(NamedTuple):
    """A setting's old and new dotted key."""

    old_key: str
    new_key: str
    sibling_name: str | None = None
    """Another field of the settings class that declares this one. Without it in the same group, a
    stored key of this name belongs to a user-defined algorithm and keeps its name."""


RENAMES = (
    Rename("algo.least_noise", "algo.min_action_std", "gae_lambda"),
    Rename("algo.replay", "algo.reuse_rollouts", "gae_lambda"),
    Rename("algo.keep_progress", "algo.keep_optimizer_state", "ppo_iterations"),
    Rename("algo.scoring_share", "algo.max_fitness_step_fraction", "shared_seeds"),
    Rename("algo.spread", "algo.init_perturbation_factor", "exploit_every"),
    Rename("algo.ppo_share", "algo.ppo_budget_fraction", "roll_back"),
    Rename("algo.check_share", "algo.check_interval_fraction", "roll_back"),
    Rename("algo.stall_spread", "algo.plateau_threshold", "roll_back"),
    Rename("algo.duel_episodes", "algo.comparison_episodes", "roll_back"),
    Rename("algo.archive", "algo.archive_size", "scout_sigma2"),
    Rename("algo.scout_sigma2", "algo.novelty_sigma2"),
    Rename("network.memory", "network.gru_hidden_size"),
    Rename("network.sequence", "network.bptt_length"),
    Rename("network.encoding", "network.encoder_dim"),
    Rename("eval.longest_gap", "eval.max_interval_steps"),
    Rename("stop.patience", "stop.target_streak"),
)
RENAMED_KEYS = {rename.old_key: rename.new_key for rename in RENAMES}

GENETIC_SEARCH_KEY = "algo.rival_share"
REMOVED_KEYS = {
    GENETIC_SEARCH_KEY: "adaptive PPO has no genetic search",
    "algo.ending_relief": "a terminal state always has the value 0",
    "algo.advantage_memory": "advantages are always standardized within each rollout",
}
"""Each removed setting, with the behaviour that applies without it."""

REMOVED_PRESETS = {("es_ppo", "classic"), ("max_ppo", "classic"), ("alt_ppo", "classic")}
"""Each removed preset, as the algorithm and the preset's name."""

RENAMED_OBJECTIVES = {"mean_return": "return_auc"}


def migrate_key(dotted_key: str) -> str:
    """Return the current name of a setting, which is `dotted_key` itself unless it was renamed."""
    return RENAMED_KEYS.get(dotted_key, dotted_key)


def check_key_is_current(dotted_key: str) -> None:
    """Raise a `ConfigError` that gives the upgrade step if a setting was renamed or removed."""
    if dotted_key == "algo.keep_progress":
        raise ConfigError(
            "algo.keep_progress was split into algo.keep_optimizer_state and, for es_ppo, "
            "algo.apply_mean_update. Use the new names."
        )
    if dotted_key in RENAMED_KEYS:
        raise ConfigError(
            f"{dotted_key} was renamed to {RENAMED_KEYS[dotted_key]}. Use the new name."
        )
    if dotted_key in REMOVED_KEYS:
        raise ConfigError(
            f"{dotted_key} was removed: {REMOVED_KEYS[dotted_key]}. Delete the setting."
        )


def check_objective_is_current(name: str) -> None:
    """Raise a `ConfigError` that gives the new name if an objective was renamed."""
    if name in RENAMED_OBJECTIVES:
        raise ConfigError(
            f"the objective {name} was renamed to {RENAMED_OBJECTIVES[name]}. Use the new name."
        )

"""Conversion of composed values into validated `RunSettings`."""

from collections.abc import Iterable, Mapping
from typing import Any

from hybrid_search._utils.env_interpolation import resolve_interpolations
from hybrid_search.algorithms.registry import find_algorithm
from hybrid_search.config.inherited_settings import get_optimizer_usage
from hybrid_search.config.overrides import get_override_key
from hybrid_search.config.renamed_settings import check_keys_are_current
from hybrid_search.config.unused_settings import check_no_unused_settings
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import Settings, flatten_dict, format_value, parse_settings
from hybrid_search.settings.optimizer import OPTIMIZER_SETTINGS
from hybrid_search.settings.run import OPTIMIZER_GROUPS, RunSettings, TrackerSettings, WandbSettings

# The groups whose `name` selects their settings class.
_POLYMORPHIC_GROUPS = ("algo", *OPTIMIZER_GROUPS, "tracker")


def parse_run_settings(values: Mapping[str, Any], overrides: Iterable[str] = ()) -> RunSettings:
    """Validate the values of one run.

    Args:
        values: The nested values of a composed or stored config.
        overrides: The user's overrides. None of them may set an unused setting, although a preset
            may.

    Returns:
        The validated settings, in which secrets are still unresolved interpolations.

    Raises:
        ConfigError: If a setting is unknown, renamed, invalid, or overridden but unused.
    """
    fields = dict(values)
    seeds = fields.pop("seeds", None)
    if seeds is not None:
        raise ConfigError(
            f"seeds={format_value(seeds)} has no effect on a single run. Add -m, or use seed=N."
        )
    models = {
        group: _get_settings_model(group, fields[group].get("name"))
        for group in _POLYMORPHIC_GROUPS
        if isinstance(fields.get(group), Mapping)
    }
    check_keys_are_current(flatten_dict(fields), models.get("algo"))
    for group, model in models.items():
        fields[group] = parse_settings(model, fields[group], group)
    settings = parse_settings(RunSettings, fields)

    _check_algorithm_has_budget(settings)
    _check_optimizers(settings)
    check_no_unused_settings(settings, set(map(get_override_key, overrides)))
    return settings


def resolve_secrets(settings: RunSettings) -> RunSettings:
    """Return the settings to train with. They may hold secrets, so never store or print them."""
    values = settings.to_dict()
    resolved_values = resolve_interpolations(values)
    return settings if resolved_values is values else parse_run_settings(resolved_values)


def _get_settings_model(group: str, name: Any) -> type[Settings]:
    """Return the settings class that `name` selects within `group`."""
    if group == "algo":
        return find_algorithm(str(name)).Settings
    if group == "tracker":
        return WandbSettings if name == "wandb" else TrackerSettings
    if str(name) not in OPTIMIZER_SETTINGS:
        raise ConfigError(f"{group}.name={name} is unknown. Use {group}=adam, sgd or rmsprop.")
    return OPTIMIZER_SETTINGS[name]


def _has_budget(settings: RunSettings) -> bool:
    return bool(settings.stop.max_env_steps or settings.stop.max_iterations)


def _check_algorithm_has_budget(settings: RunSettings) -> None:
    if find_algorithm(settings.algo.name).needs_budget and not _has_budget(settings):
        raise ConfigError(
            f"algo={settings.algo.name} needs a budget to divide between its phases. "
            "Set stop.max_env_steps or stop.max_iterations."
        )


def _check_optimizers(settings: RunSettings) -> None:
    """Check that exactly the optimizers that the algorithm uses are configured."""
    algo = settings.algo
    is_needed = get_optimizer_usage(type(algo))
    for group in OPTIMIZER_GROUPS:
        optimizer = getattr(settings, group)
        if optimizer is None:
            if is_needed[group]:
                raise ConfigError(
                    f"algo.name={algo.name} needs an {group}. Add `- /{group}: adam` to the "
                    f"defaults list of its YAML file, or pass +{group}=adam."
                )
        elif not is_needed[group]:
            raise ConfigError(f"{group} would have no effect on algo={algo.name}. Remove it.")
        elif optimizer.schedule and not _has_budget(settings):
            raise ConfigError(
                f"{group}.schedule={optimizer.schedule} needs a budget to decay over. "
                f"Set stop.max_env_steps or stop.max_iterations, or {group}.schedule=null."
            )

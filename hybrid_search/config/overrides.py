"""Parsing and completion of `key=value` overrides."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import OverrideParseException

from hybrid_search.config.renamed_settings import check_non_algo_keys_are_current
from hybrid_search.config.yaml_text import check_no_commas_in_numbers
from hybrid_search.settings.adaptive import AdaptivePpoSettings
from hybrid_search.settings.base import quote_string
from hybrid_search.settings.run import is_operational_key
from hybrid_search.settings.sac import SacSettings

SCALE_GROUPS = ("budget_size", "episode_length")
"""The groups that hold no values, and by whose choices the presets adapt to a run's scale."""
CONFIG_GROUPS = (
    *("algo", "env", "preset", "network", "optimizer", "es_optimizer", "tracker"),
    *SCALE_GROUPS,
)
"""The groups from which a run selects one choice each."""

# A config may lack these keys: they are arguments of an env or a module, or they are newer than a
# stored config. Their overrides get Hydra's `++` prefix, which adds a missing key.
_OPTIONAL_KEY_PREFIXES = (
    "accept_code_change",
    "adapt_inherited_stats",
    "callbacks",
    "env.convert_lists",
    "env.find_hidden_masks",
    "env.kwargs",
    "env.train_",
    "env.eval_",
    "env.isolate",
    "env.use_masks",
    "eval.max_interval_steps",
    "init_from",
    "network.kwargs",
)
# The config group and choice that an override of each key selects.
_IMPLIED_GROUP_CHOICES = {
    "env.id": ("env", "gym"),
    "network.target": ("network", "module"),
    "network.gru_hidden_size": ("network", "gru"),
    "network.convolutions": ("network", "cnn"),
    "network.encoder_dim": ("network", "cnn"),
    # Hydra would reject a setting of SAC before the rule for the defaults could select SAC.
    **{
        f"algo.{name}": ("algo", "sac")
        for name in SacSettings.model_fields
        if name not in AdaptivePpoSettings.model_fields
    },
}
# The setting that shows each group's choice, for a run that has no stored group choices.
_GROUP_IDENTITY_KEYS = {
    "algo": "algo.name",
    "env": "env.id",
    "preset": "preset",
    "optimizer": "optimizer.name",
    "es_optimizer": "es_optimizer.name",
    "network": "network",
}
# The keys whose value is quoted as a whole if Hydra cannot parse it.
_TEXT_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweeper.constraints", "init_from")
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|\$\{[^}]*\}|[^\s,\[\]{}()'"][^,\[\]{}()'"]*""")
_MAPPING_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|\$\{[^}]*\}|[^\s,:\[\]{}'"][^,:\[\]{}'"]*""")
_MAPPING_START = re.compile(r"(?<!\$)\{")


@dataclass(frozen=True)
class ExplicitOverrides:
    """The settings that the user set, on the command line or in the user's YAML files.

    Every other setting has its default value.

    Attributes:
        keys: The dotted keys that the user set.
        groups: The choice for each config group that the user selected.
        files: The config paths, such as `preset/ppo/network/mlp`, of the user's non-empty files.
    """

    keys: frozenset[str]
    groups: Mapping[str, str]
    files: frozenset[str] = frozenset()

    def overlaps(self, key: str) -> bool:
        """Return whether the user set `key`, one of its children or one of its parents."""
        return any(
            _is_within(explicit_key, key) or _is_within(key, explicit_key)
            for explicit_key in self.keys
        )

    def covers(self, key: str, stored_groups: Mapping[str, str]) -> bool:
        """Return whether the user determined the value of `key` when continuing a stored run.

        Args:
            key: A dotted key.
            stored_groups: The group choices that the stored run began with. Selecting a different
                choice for any of them makes every key explicit.
        """
        explicit_keys = set(self.keys)
        for group, choice in self.groups.items():
            if is_operational_key(group) or group.startswith("hydra/"):
                continue
            if group not in stored_groups:
                explicit_keys.add(_GROUP_IDENTITY_KEYS.get(group, group))
            elif stored_groups[group] != choice:
                return True
        return any(_is_within(key, explicit_key) for explicit_key in explicit_keys)


def _is_within(key: str, parent_key: str) -> bool:
    """Return whether `key` is `parent_key` or one of its children."""
    return f"{key}.".startswith(f"{parent_key}.")


def get_override_key(override: str) -> str:
    """Return the dotted key of an override, without Hydra's `+` and `~` prefixes."""
    return override.partition("=")[0].lstrip("+~")


def parse_overrides(overrides: Sequence[str]) -> list[Override]:
    """Parse overrides with Hydra's grammar.

    Raises:
        ConfigError: If an override names a renamed or removed setting outside `algo`.
        OverrideParseException: If an override does not follow the grammar.
    """
    check_non_algo_keys_are_current(map(get_override_key, overrides))
    return OverridesParser.create().parse_overrides(list(overrides))


def complete_overrides(overrides: Sequence[str], *, imply_groups: bool = True) -> list[str]:
    """Add the quotes, prefixes and group choices that Hydra needs and that users may omit.

    Args:
        overrides: The overrides as the user wrote them.
        imply_groups: Whether a key such as `env.id` also selects its group (`env=gym`). Without
            that choice the run would silently inherit CartPole's settings.

    Returns:
        The completed overrides, followed by the implied group choices.

    Raises:
        ConfigError: If an override names a renamed or removed setting outside `algo`, or a number
            in it contains a comma.
    """
    check_non_algo_keys_are_current(map(get_override_key, overrides))
    completed = []
    for override in overrides:
        key, _, value = override.partition("=")
        if key not in _TEXT_KEYS:
            check_no_commas_in_numbers(value, key)
        prefix = "++" if override.startswith(_OPTIONAL_KEY_PREFIXES) else ""
        completed.append(prefix + _quote_if_needed(override))
    if imply_groups:
        choices = find_implied_choices({override.partition("=")[0] for override in overrides})
        completed += [f"{group}={choice}" for group, choice in choices.items()]
    return completed


def find_implied_choices(keys: Collection[str]) -> dict[str, str]:
    """Return the choice of each group that one of `keys` implies and that is not in `keys`."""
    choices: dict[str, str] = {}
    for key, (group, choice) in _IMPLIED_GROUP_CHOICES.items():
        if key in keys and group not in keys and f"{group}.name" not in keys:
            choices.setdefault(group, choice)
    return choices


def _quote_if_needed(override: str) -> str:
    """Quote non-ASCII text and paths with brackets, which Hydra cannot parse without quotes."""
    key, separator, value = override.partition("=")
    is_flag = not separator or key.startswith("-")
    if is_flag or (value.isascii() and key not in _TEXT_KEYS):
        return override
    try:
        parse_overrides([override])
    except OverrideParseException:
        if key in _TEXT_KEYS:
            return f"{key}={quote_string(value)}"
        token_pattern = _MAPPING_TOKEN if _MAPPING_START.search(value) else _TOKEN
        return f"{key}={token_pattern.sub(_quote_token, value)}"
    return override


def _quote_token(match: re.Match[str]) -> str:
    token = match[0]
    if token.isascii() or token[0] in "'\"":
        return token
    return quote_string(token.strip())

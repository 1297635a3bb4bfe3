"""Translation of the errors of Hydra, OmegaConf and the YAML parser into one-line messages."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from hybrid_search.config.env_ids import suggest_envs
from hybrid_search.config.renamed_settings import check_keys_are_current, is_removed_preset
from hybrid_search.config.sb3_names import describe_sb3_name
from hybrid_search.config.schema_defaults import list_setting_keys
from hybrid_search.errors import ConfigError

_UNKNOWN_KEY_MARKERS = ("To append to your config use", "No match in the defaults list")
_MISSING_KEY_MESSAGE = re.compile(r"Could not (?:override|delete from config\.) '(?P<key>[^']+)'")
_OMEGACONF_DETAIL_PREFIXES = ("full_key", "object_type", "reference_type")


@contextmanager
def translate_hydra_errors() -> Iterator[None]:
    """Turn errors of Hydra, OmegaConf and the YAML parser into a one-line `ConfigError`."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} is not set. Add {error.full_key}=VALUE.") from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        if match := _MISSING_KEY_MESSAGE.match(str(error)):
            check_keys_are_current([match["key"]])
        raise ConfigError(_format_hydra_error(error)) from None


def _format_hydra_error(error: Exception) -> str:
    text = str(error).split("Config search path:")[0].split("See http")[0]
    if any(marker in text for marker in _UNKNOWN_KEY_MARKERS):
        # Both messages end with the advice "use +key=value".
        override = text.rpartition(" use +")[2].splitlines()[0]
        return _format_unknown_setting(override)
    if isinstance(error, MissingConfigException) and error.options:
        return _format_unknown_choice(str(error.missing_cfg_file), error.options)
    if isinstance(error, OverrideParseException):
        return (
            f"cannot parse {error.override!r} as key=value. A value with characters other than "
            "letters, digits and /:+.$%*@?|- needs inner quotes, as in \"key='a (b)'\"."
        )
    if isinstance(error, HydraException) and error.__cause__:
        text += f": {error.__cause__}"
    lines = [line.strip() for line in text.splitlines()]
    return " ".join(
        line for line in lines if line and not line.startswith(_OMEGACONF_DETAIL_PREFIXES)
    )


def _format_unknown_setting(override: str) -> str:
    """Describe an override of a key that the config lacks, and suggest the intended key."""
    key = override.partition("=")[0]
    name = key.rpartition(".")[2]
    message = (
        f"{override} would have no effect: the chosen algo, optimizer and env have no such setting."
    )
    known_keys = list_setting_keys()
    if key not in known_keys:
        same_name_keys = [known for known in known_keys if known.rpartition(".")[2] == name]
        if not same_name_keys and (sb3_message := describe_sb3_name(key, name)):
            return sb3_message
        if similar_keys := same_name_keys or difflib.get_close_matches(key, known_keys, 1, 0.75):
            return f"{message} Did you mean {' or '.join(similar_keys)}?"
    return f"{message} Remove it or check its spelling; `--help` lists the settings."


def _format_unknown_choice(config_path: str, options: Sequence[str]) -> str:
    """Describe a missing config file as an unknown choice of its group."""
    is_env = config_path.startswith("env/")  # A Gymnasium id may contain a slash.
    group, _, choice = config_path.partition("/") if is_env else config_path.rpartition("/")
    advice = f"Choose from: {', '.join(options)}."
    parent_group, _, algo = group.rpartition("/")
    if parent_group == "preset" and algo != "env":
        if is_removed_preset(algo, choice):
            return (
                f"preset={choice} was removed for algo={algo}. {advice} "
                "To continue a stored run, use: hybrid-search resume DIR"
            )
        return f"algo={algo} has no preset={choice}. {advice}"
    if is_env:
        advice += " A Gymnasium id with its version, such as HalfCheetah-v5, also works."
        if similar_envs := suggest_envs(choice, options):
            advice = f"Did you mean {' or '.join(similar_envs)}? {advice}"
    return f"{group}={choice} is unknown. {advice}"

"""The `_when_` section of a config file: values that apply to certain choices of the groups.

```yaml
algo:
  epochs: 3
_when_:
  network=cnn,gru env=pendulum:
    algo:
      epochs: 10
```

A condition has the same form as under `hydra.sweeper.when`: a comma separates alternatives, and
all space-separated terms must hold. Matching entries override the file's other values in order.
They have the file's priority, so a later file in the defaults list overrides them.
"""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hybrid_search.errors import ConfigError

CONDITIONAL_KEY = "_when_"


def apply_conditional_values(file_config: Any, group_choices: Mapping[str, str]) -> None:
    """Replace the `_when_` section of one config file by the values of its matching entries.

    Args:
        file_config: The contents of the file, which are modified in place.
        group_choices: The selected choice of each config group.

    Raises:
        ConfigError: If the section or one of its conditions is malformed.
    """
    if not isinstance(file_config, DictConfig) or CONDITIONAL_KEY not in file_config:
        return
    section = file_config.pop(CONDITIONAL_KEY)
    if not isinstance(section, DictConfig):
        raise ConfigError(f"{CONDITIONAL_KEY} must be a mapping from conditions to values.")
    for condition, values in section.items():
        if not OmegaConf.is_dict(values):
            raise ConfigError(f"{CONDITIONAL_KEY}: {condition!s} must hold a mapping of values.")
        if _is_satisfied(str(condition), group_choices):
            file_config.merge_with(values)


def _is_satisfied(condition: str, group_choices: Mapping[str, str]) -> bool:
    """Return whether every `group=choice,...` term of `condition` matches `group_choices`."""
    for term in condition.split():
        group, _, choices = term.partition("=")
        if not choices:
            raise ConfigError(
                f"{CONDITIONAL_KEY}: cannot parse the condition {condition!r}. "
                "Write it as group=choice or group=choice,choice."
            )
        if group_choices.get(group) not in choices.split(","):
            return False
    return True

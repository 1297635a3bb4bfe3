"""Recovers what the migration of a `sweep.json` would have supplied, if that file is lost."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from hybrid_search.storage.files import read_bytes
from hybrid_search.storage.migrations.sweep_v2 import check_no_removed_settings, restore_mean_update

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def migrate_rebuilt_base_configs(
    base_configs: Mapping[str, dict[str, Any] | str],
    directory: Path,
    swept_keys: Collection[str],
    fixed_keys: Collection[str],
) -> dict[str, dict[str, Any] | str]:
    """Complete the base configs of a manifest that is rebuilt from runs of any format.

    Args:
        base_configs: By name of group combination, the base config or its error message.
        directory: The sweep directory.
        swept_keys: The keys that the sweep's command sweeps.
        fixed_keys: The keys that it fixes.

    Raises:
        ConfigError: If a run was trained with a removed setting.
    """
    stored_configs = list(_iter_stored_configs(directory))
    check_no_removed_settings(directory, stored_configs)
    migrated = dict(base_configs)
    for name, base_config in base_configs.items():
        if isinstance(base_config, dict):
            migrated[name] = restore_mean_update(
                base_config, stored_configs, swept_keys, fixed_keys
            )
    return migrated


def _iter_stored_configs(directory: Path) -> Iterator[Any]:
    """Yield the content of each run's readable `config.yaml`, without migrating it."""
    for path in sorted(directory.glob("trial-*/seed-*/config.yaml")):
        try:
            config = yaml.load(read_bytes(path), _YAML_LOADER)
        except OSError, yaml.YAMLError:
            continue  # The sweep quarantines a corrupt run when it loads it.
        yield config

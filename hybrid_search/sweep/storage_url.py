"""Keeps the password in the URL of an Optuna storage out of every file and message."""

import copy
import re
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write

from hybrid_search._utils.secrets import register_secret

_STORAGE_KEY = "hydra.sweeper.storage"
_PLAIN_INTERPOLATION = re.compile(r"\$\{[^{},]*\}")
"""Matches an interpolation without a default value, which holds no literal text."""
_PLACEHOLDER = "\0"
_SECRET_PARAMETER = re.compile(
    r"(?:pass|pwd|secret|token|key|credential|auth)\w*\s*(?:=|%3D)([^&;]*)", re.IGNORECASE
)


def find_passwords(url: str | None) -> list[str]:
    """Return the passwords that are written out in `url`, and not read from a variable."""
    text = _PLAIN_INTERPOLATION.sub(_PLACEHOLDER, url or "")
    address = text.partition("//")[2] or text
    user_info = address.rpartition("@")[0]
    candidates = [user_info.partition(":")[2], *_SECRET_PARAMETER.findall(text)]
    return [candidate for candidate in candidates if candidate.strip(_PLACEHOLDER)]


def remove_storage_password(config: DictConfig) -> DictConfig:
    """Return `config` without a storage URL that has a password, and hide that in messages.

    Hydra writes a job's config and overrides into `hydra.output_subdir`. A launcher pickles them
    together with Hydra's global config and config store, so the URL is removed from those too.
    """
    passwords = find_passwords(_get_raw_url(config))
    for password in passwords:
        register_secret(password, "***")
    hydra_overrides: Any = OmegaConf.to_container(config.hydra.overrides.hydra)
    if not any(map(find_passwords, [*hydra_overrides, *_list_stored_urls()])) and not passwords:
        return config
    for node in _list_stored_configs():
        _clear_url(node)
    config = copy.deepcopy(config)
    _clear_url(config)
    with read_write(config.hydra):
        config.hydra.overrides.hydra = [
            f"{_STORAGE_KEY}=null" if _STORAGE_KEY in line else line for line in hydra_overrides
        ]
    if HydraConfig.initialized():
        HydraConfig.instance().set_config(config)
    return config


def _list_stored_configs() -> list[DictConfig]:
    """Return the top-level configs in Hydra's config store, which include the user's sweep file."""
    entries = ConfigStore.instance().repo.values()
    return [entry.node for entry in entries if not isinstance(entry, dict)]


def _list_stored_urls() -> list[str | None]:
    return list(map(_get_raw_url, _list_stored_configs()))


def _get_raw_url(config: DictConfig) -> str | None:
    """Return the storage URL without resolving its interpolations."""
    value: Any = OmegaConf.to_container(config)
    for name in _STORAGE_KEY.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, str) else None


def _clear_url(config: DictConfig) -> None:
    if find_passwords(_get_raw_url(config)):
        with read_write(config.hydra):
            config.hydra.sweeper.storage = None

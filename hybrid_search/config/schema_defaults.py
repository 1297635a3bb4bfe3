"""Adds the schema's default values to a composed config.

The YAML files omit settings that are off. Hydra rejects an override of a key that the config
lacks, so the loader adds those settings before it applies the command line.
"""

import functools
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import PydanticSerializationError, to_jsonable_python

from hybrid_search.algorithms.registry import ALGORITHMS, find_algorithm
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import Settings, get_default_values
from hybrid_search.settings.cloning import CloningSettings
from hybrid_search.settings.env import EnvSettings
from hybrid_search.settings.evaluation import EvalSettings
from hybrid_search.settings.network import NetworkSettings
from hybrid_search.settings.optimizer import OPTIMIZER_SETTINGS, OptimizerSettings
from hybrid_search.settings.run import (
    OPTIMIZER_GROUPS,
    CheckpointSettings,
    RunSettings,
    WandbSettings,
)
from hybrid_search.settings.stop import StopSettings

_SCHEMA_BY_GROUP: dict[str, type[Settings]] = {
    "env": EnvSettings,
    "network": NetworkSettings,
    "optimizer": OptimizerSettings,
    "es_optimizer": OptimizerSettings,
    "stop": StopSettings,
    "eval": EvalSettings,
    "checkpoint": CheckpointSettings,
    "cloning": CloningSettings,
}


def add_schema_defaults(config: DictConfig) -> None:
    """Add, in place, each setting that has a default in the schema and is absent from `config`."""
    run_defaults = get_default_values(RunSettings)
    for group in OPTIMIZER_GROUPS:
        del run_defaults[group]  # An algorithm without that optimizer must reject its settings.
    _add_missing_values(config, run_defaults)
    for key, node in config.items_ex(resolve=False):
        if isinstance(node, DictConfig) and (schema := _find_schema(str(key), node)):
            # Only an algorithm's schema can be the user's, with defaults of any type.
            defaults = _get_yaml_defaults(schema) if key == "algo" else get_default_values(schema)
            _add_missing_values(node, defaults)


def list_setting_keys() -> list[str]:
    """Return the dotted key of every setting that some algorithm, optimizer or tracker has."""
    schemas: list[tuple[str, type[Settings]]] = [
        *_SCHEMA_BY_GROUP.items(),
        *(("algo", algorithm.Settings) for algorithm in ALGORITHMS.values()),
        *((group, schema) for group in OPTIMIZER_GROUPS for schema in OPTIMIZER_SETTINGS.values()),
        ("tracker", WandbSettings),
    ]
    group_keys = (f"{group}.{name}" for group, schema in schemas for name in schema.model_fields)
    return list(dict.fromkeys([*RunSettings.model_fields, *group_keys]))


def _get_yaml_defaults(schema: type[Settings]) -> dict[str, Any]:
    """Return, as YAML values, the defaults that their fields parse back to an equal value.

    The other fields stay absent from the config, so Pydantic supplies their defaults. Examples are
    a strict tuple, enum or `Path`, and a factory that reads the values of other fields.
    """
    defaults = {}
    for name, field in schema.model_fields.items():
        if field.is_required() or field.default_factory_takes_validated_data:
            continue
        default = field.get_default(call_default_factory=True)
        field_model = _create_field_model(schema, name)
        with suppress(PydanticSerializationError, ValidationError):
            yaml_value = to_jsonable_python(default)
            if getattr(field_model.model_validate({name: yaml_value}), name) == default:
                defaults[name] = yaml_value
    return defaults


@functools.cache
def _create_field_model(schema: type[Settings], name: str) -> type[BaseModel]:
    """Create a model that has only the field `name` of `schema`."""
    field = schema.model_fields[name]
    field_definitions: dict[str, Any] = {name: (field.annotation, field)}
    return create_model("Default", __config__=schema.model_config, **field_definitions)


def _add_missing_values(node: DictConfig, defaults: dict[str, object]) -> None:
    existing_names = set(node.keys())
    for name, value in defaults.items():
        if name not in existing_names:
            node[name] = value


def _find_schema(group: str, node: DictConfig) -> type[Settings] | None:
    """Return the settings class of a top-level node, or None if it has no defaults to add."""
    if group not in ("algo", "tracker"):
        return _SCHEMA_BY_GROUP.get(group)
    name = OmegaConf.select(node, "name", throw_on_resolution_failure=False)
    if group == "tracker":
        return WandbSettings if name == "wandb" else None
    # An override may still replace an unknown `algo.name`. Otherwise validation reports it.
    with suppress(ConfigError):
        return find_algorithm(str(name)).Settings
    return None

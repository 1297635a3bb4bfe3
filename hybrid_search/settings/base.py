"""The base class of all settings, and helpers for dotted keys and command-line values."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Final

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from hybrid_search.errors import ConfigError

MISSING: Final = Ellipsis
"""What `get_by_path` returns for an absent key. None is a valid value of many settings."""

_UNQUOTED_STRING = re.compile(r"(?!(?i:null|true|false|inf|nan)$)[A-Za-z_/][\w./:+@%-]*", re.ASCII)
_BACKSLASHES_BEFORE_QUOTE = re.compile(r"(?P<backslashes>\\*)(?P<quote>'|\Z)")
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")
_MISSPELT_NUMBER = re.compile(r"-?0\d|-?[\d.]+[, ']\d")
_PATH_SEGMENT = re.compile(r"[^.\[\]]+")


def _convert_integral_float(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


LenientInt = Annotated[int, BeforeValidator(_convert_integral_float)]
"""An integer that may be written as an integral float, such as `2e6`."""


class Settings(BaseModel):
    """An immutable, strictly typed group of settings.

    A field has a default only if that value turns its feature off. All other values come from
    the YAML files in `conf/`.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True
    )


def get_default_values(model: type[Settings]) -> dict[str, Any]:
    """Return the default of each field of `model` that has one, by field name."""
    return {
        name: field.get_default(call_default_factory=True, validated_data={})
        for name, field in model.model_fields.items()
        if not field.is_required()
    }


def _escape_quote(match: re.Match[str]) -> str:
    """Double the backslashes before a quote or the end of the string, and escape the quote."""
    backslashes = match["backslashes"] * 2
    return backslashes + "\\'" if match["quote"] else backslashes


def quote_string(text: str) -> str:
    """Quote `text` for Hydra's override grammar, where a backslash only escapes before a quote."""
    return f"'{_BACKSLASHES_BEFORE_QUOTE.sub(_escape_quote, text)}'"


def format_value(value: Any, *, quote_strings: bool = True) -> str:
    """Format a value as it is written in a command-line override.

    Args:
        value: A scalar, or nested lists and mappings of scalars.
        quote_strings: Whether to quote strings that Hydra would parse as something else.

    Returns:
        The text after the `=` of the override.
    """
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str) and quote_strings and not _UNQUOTED_STRING.fullmatch(value):
        return quote_string(value)
    if isinstance(value, list | tuple):
        items = [format_value(item, quote_strings=quote_strings) for item in value]
        return "[" + ",".join(items) + "]"
    if isinstance(value, Mapping):
        items = [
            f"{key}:{format_value(item, quote_strings=quote_strings)}"
            for key, item in value.items()
        ]
        return "{" + ",".join(items) + "}"
    return str(value)


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to dotted keys: `{"algo": {"clip": 0.2}}` to `{"algo.clip": 0.2}`.

    Args:
        values: The nested mappings. An empty one yields no key.
        prefix: Text to prepend to every key, including its trailing dot.

    Returns:
        The leaf values by dotted key.
    """
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat_values.update(flatten_dict(value, f"{prefix}{key}."))
        else:
            flat_values[f"{prefix}{key}"] = value
    return flat_values


def unflatten_dict(flat_values: Mapping[str, Any], destination: dict[str, Any]) -> dict[str, Any]:
    """Invert `flatten_dict`.

    Args:
        flat_values: Values by dotted key.
        destination: The dict to write into. It may hold the empty mappings that flattening drops.

    Returns:
        `destination`.
    """
    for key, value in flat_values.items():
        *parent_names, name = key.split(".")
        node = destination
        for parent_name in parent_names:
            node = node.setdefault(parent_name, {})
        node[name] = value
    return destination


def get_by_path(values: Any, key: str) -> Any:
    """Return the value at a Hydra key such as `env.wrappers[0].name`, or `MISSING`."""
    node = values
    try:
        for segment in _PATH_SEGMENT.findall(key):
            node = node[int(segment) if isinstance(node, list) else segment]
    except LookupError, TypeError, ValueError:
        return MISSING
    return node


def parse_settings[S: Settings](model: type[S], values: Any, prefix: str = "") -> S:
    """Validate `values` against a settings class.

    Args:
        model: The settings class.
        values: A mapping from field names to values.
        prefix: The dotted key of `values` in the config, for error messages.

    Returns:
        The validated settings.

    Raises:
        ConfigError: With a one-line message that names the first invalid setting.
    """
    try:
        return model.model_validate(values)
    except ValidationError as validation_error:
        errors = validation_error.errors()
    # A union type reports one error per member. That of a literal member says the least.
    non_literal_errors = [error for error in errors if "literal[" not in str(error["loc"])]
    raise ConfigError(_format_validation_error((non_literal_errors or errors)[0], prefix))


def _format_validation_error(error: ErrorDetails, prefix: str) -> str:
    """Restate a Pydantic error in terms of command-line overrides."""
    # Segments with brackets name a member of a union type, not a setting.
    segments = [str(segment) for segment in error["loc"] if "[" not in str(segment)]
    key = ".".join(segment for segment in (prefix, *segments) if segment)
    value = error["input"]
    match error["type"]:
        case "missing":
            return f"{key} is not set. Add {key}=VALUE."
        case "extra_forbidden":
            return f"{key}={format_value(value)} would have no effect here. Remove it."
        case "value_error":
            return str(error["ctx"]["error"])
        case "int_type" | "float_type" if isinstance(value, str) and _MISSPELT_NUMBER.match(value):
            return (
                f"{key}={value} is not a number. Write it without leading zeros, spaces or "
                "commas, as in 2000, 2e3 or 0.5."
            )
        case "int_type" | "float_type" if isinstance(value, str) and _NUMBER.fullmatch(value):
            return f"{key}={value!r} is a string, not a number. Remove the quotes."
    requirement = error["msg"].replace("Input should", "it must").replace(" should ", " must ")
    return f"{key}={format_value(value)} is invalid: {requirement}."

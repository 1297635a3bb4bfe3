"""Loading of the user's YAML files, without the YAML 1.1 rules that silently change a number."""

import io
import json
import re

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf

from hybrid_search.errors import ConfigError

_OCTAL_NUMBER = re.compile(r"(?P<sign>[-+]?)0+(?P<digits>[0-7][0-7_]*)")
_BASE_60_NUMBER = re.compile(r"[-+]?[1-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?")
# Digits with a leading zero after a comma, as in `1,000` or `0,001`, are no value of their own.
_ZERO_PADDED_GROUP = re.compile(r"(?<![\w.])(0|[1-9]\d*)(,\d{3})*,0\d+(,\d{3})*(?!\w)")
# In `1,500, 2,500` and `0,1; 0,25`, the commas without a space are part of the numbers.
_LIST_OF_NUMBERS_WITH_COMMAS = re.compile(r"-?\d+,\d+([,;] +-?\d+,\d+)+")
_QUOTED_TEXT = re.compile(r"""'[^']*'|"[^"]*\"""")


def decode_yaml(content: bytes, file_name: str) -> str:
    """Decode a YAML file, which has the same encodings as JSON: UTF-8, UTF-16 or UTF-32.

    Raises:
        ConfigError: If the file has another encoding.
    """
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file_name} is not valid UTF-8 ({error}). Save it as UTF-8.") from None


def parse_yaml(text: str, file_name: str) -> DictConfig | ListConfig:
    """Parse YAML as OmegaConf does, except that `02000` is decimal, as in YAML 1.2.

    Args:
        text: The content of the file.
        file_name: The name of the file in error messages.

    Raises:
        ConfigError: If an unquoted number contains a comma or a colon.
        YAMLError: If the text is not valid YAML.
    """
    pieces = []
    position = 0
    for token in yaml.scan(_create_stream(text, file_name)):
        if not (isinstance(token, yaml.ScalarToken) and token.plain):
            continue
        assert token.start_mark is not None
        assert token.end_mark is not None
        start, end = token.start_mark.index, token.end_mark.index
        _check_scalar(text, start, end, f"{file_name}, line {token.start_mark.line + 1}")
        if match := _OCTAL_NUMBER.fullmatch(token.value):
            pieces += [text[position:start], match["sign"], match["digits"]]
            position = end
    return OmegaConf.load(_create_stream("".join(pieces) + text[position:], file_name))


def check_no_commas_in_numbers(value: str, location: str) -> None:
    """Check that no unquoted number in a value has a thousands separator or a decimal comma.

    Args:
        value: A value in YAML's syntax or in Hydra's override grammar.
        location: The key or the line of the value, which starts the error message.

    Raises:
        ConfigError: If a comma can only be part of a number, although it separates values.
    """
    unquoted = _QUOTED_TEXT.sub("", value)
    match = _ZERO_PADDED_GROUP.search(unquoted) or _LIST_OF_NUMBERS_WITH_COMMAS.fullmatch(unquoted)
    if match:
        raise ConfigError(
            f"{location}: a comma separates values, so {match[0]} is ambiguous. Write numbers as "
            "1000 or 0.001, or quote the value if it is a string."
        )


def _check_scalar(text: str, start: int, end: int, location: str) -> None:
    """Check the unquoted scalar `text[start:end]`."""
    scalar = text[start:end]
    if _BASE_60_NUMBER.fullmatch(scalar):
        raise ConfigError(
            f"{location}: YAML reads {scalar} as a number in base 60. Write a plain number, or "
            "quote the value if it is a string."
        )
    # Between brackets, YAML has already split `1,000` into two scalars.
    prefix_start = start
    while prefix_start > 0 and text[prefix_start - 1] in "0123456789.,":
        prefix_start -= 1
    check_no_commas_in_numbers(text[prefix_start:end], location)


def _create_stream(text: str, file_name: str) -> io.StringIO:
    """Create a stream whose name the YAML parser quotes in its errors."""
    stream = io.StringIO(text)
    stream.name = file_name
    return stream

"""Redaction of values that were read from environment variables."""

_MIN_SECRET_LENGTH = 4
"""Replacing every `1` or `on` would garble a message and protect nothing."""

_placeholders: dict[str, str] = {}
"""The replacement text for each registered secret."""


def register_secret(value: str, placeholder: str) -> None:
    """Make `redact_secrets` replace `value`, both verbatim and as `repr` escapes it.

    Args:
        value: The secret. It is ignored if it has fewer than four characters.
        placeholder: The text to show in its place.
    """
    if len(value) >= _MIN_SECRET_LENGTH:
        escaped_value = repr(value)[1:-1]
        _placeholders[value] = placeholder
        _placeholders[escaped_value] = placeholder


def redact_secrets(text: str) -> str:
    """Return `text` with every registered secret replaced by its placeholder."""
    # The longest comes first, because one secret may contain another.
    for secret in sorted(_placeholders, key=len, reverse=True):
        text = text.replace(secret, _placeholders[secret])
    return text

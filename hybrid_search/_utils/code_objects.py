"""Traverses the compiled code of Python functions and modules."""

from collections.abc import Iterator
from types import CodeType


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)

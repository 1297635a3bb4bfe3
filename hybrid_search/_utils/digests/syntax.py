"""Syntax trees without comments, docstrings and formatting, and what they refer to."""

import ast
import hashlib
import importlib.util
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_DIGEST_LENGTH = 12
_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "type_ignores"})
_SKIPPED_CONDITIONS = frozenset(
    {"__name__ == '__main__'", "'__main__' == __name__", "TYPE_CHECKING", "typing.TYPE_CHECKING"}
)
_OBJECT_REFERENCE = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w./-]*")
_IMPORT_FUNCTIONS = frozenset({"import_module", "__import__"})
_WRITE_FUNCTION = re.compile(r"write\w*|save\w*|dump|to_(csv|json|parquet|pickle|hdf)|touch|tofile")
_READ_FUNCTION = re.compile(r"load(txt)?|genfromtxt|fromfile|read_\w+")
_INPUT_PARAMETER = re.compile(r"(?<![a-z])(data|dataset|input)(?![a-z])")
_WRITE_MODE = re.compile(r"[wax][bt+]*|r[bt]?\+[bt]?")


def compute_digest(content: str | bytes | memoryview) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 hash of `content`."""
    if isinstance(content, str):
        content = content.encode()
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def parse_source(source: str | bytes) -> ast.Module:
    """Parse `source`, without repeating the warnings that its import has already given."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


class _InertCodeRemover(ast.NodeTransformer):
    """Removes docstrings, `pass`, and blocks that do not run when the module is imported."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_If(self, node: ast.If) -> ast.AST | None:
        is_skipped = not node.orelse and ast.unparse(node.test) in _SKIPPED_CONDITIONS
        return None if is_skipped else self.generic_visit(node)


def remove_inert_code(tree: ast.AST) -> ast.AST:
    """Remove, in place, the statements that cannot affect training, and return `tree`."""
    return _InertCodeRemover().visit(tree)


def serialize_tree(node: Any) -> str:
    """Return a text for a syntax tree that, unlike `ast.dump`, is the same on every Python."""
    if isinstance(node, list):
        return f"[{','.join(map(serialize_tree, node))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    # A field that a later Python adds is empty in code that does not use the new syntax.
    fields = [
        f"{name}={serialize_tree(value)}"
        for name, value in sorted(ast.iter_fields(node))
        if value and name not in _IGNORED_FIELDS
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def iter_strings(tree: ast.AST) -> Iterator[str]:
    """Yield the string literals of a syntax tree."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def get_referenced_module(text: str) -> str | None:
    """Return the module of a reference such as `my_envs:Maze-v0`, or None for any other text."""
    match = _OBJECT_REFERENCE.fullmatch(text)
    return match[1] if match else None


def iter_imported_modules(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield every name that may be a module which a syntax tree imports, also through a string.

    Args:
        tree: The syntax tree.
        package: The package against which relative imports are resolved.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and _get_function_name(node) in _IMPORT_FUNCTIONS:
            yield from iter_strings(node)
    yield from filter(None, map(get_referenced_module, iter_strings(tree)))


def may_write_files(tree: ast.AST) -> bool:
    """Return whether a syntax tree calls a function such as `save`, or opens a file for writing."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Call):
            continue
        name = _get_function_name(node)
        has_write_mode = name == "open" and any(map(_WRITE_MODE.fullmatch, iter_strings(node)))
        if has_write_mode or _WRITE_FUNCTION.fullmatch(name):
            return True
    return False


def iter_input_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield the calls that read a file, and the defaults of parameters such as `data_path`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _READ_FUNCTION.fullmatch(_get_function_name(node)):
            yield node
        elif isinstance(node, ast.arguments):
            for parameter, default in _iter_defaults(node):
                if default and _INPUT_PARAMETER.search(parameter.arg):
                    yield default


def _iter_defaults(node: ast.arguments) -> Iterator[tuple[ast.arg, ast.expr | None]]:
    """Pair parameters with their defaults. Those of positional parameters align at the end."""
    positional_parameters = [*node.posonlyargs, *node.args]
    yield from zip(reversed(positional_parameters), reversed(node.defaults), strict=False)
    yield from zip(node.kwonlyargs, node.kw_defaults, strict=True)


def _get_function_name(call: ast.Call) -> str:
    """Return the last component of the name that is called, or an empty string."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")

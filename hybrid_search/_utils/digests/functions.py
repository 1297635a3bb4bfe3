"""The digest of one function, and the global and captured values that it reads and modifies."""

import ast
import copy
import dis
import functools
import inspect
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from hybrid_search._utils.code_objects import iter_code_objects
from hybrid_search._utils.digests import syntax
from hybrid_search._utils.digests.modules import find_input_file_names

type AccessPath = tuple[Any, ...]
"""A variable's name, followed by attribute names and keys: `args.sizes[0]` has three items."""

_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "extend", "insert", "setdefault", "update"}
)
_MARKER_LINE = 10**7
"""A line number beyond any real one."""
_UNSTABLE_OPERATIONS = frozenset({"PUSH_NULL", "EXTENDED_ARG", "NOP"})
"""Whether these appear depends on the code around a function."""


class FunctionSummary(NamedTuple):
    """What the code of a function does.

    Attributes:
        digest: The digest of its code.
        read_paths: The variables that it reads, local ones included.
        modified_paths: The variables that it modifies in place or declares global or nonlocal.
        imported_modules: The names that may be modules which it imports.
        strings: Its string literals.
        input_names: Its string literals that may name a file which it reads.
    """

    digest: str
    read_paths: frozenset[AccessPath]
    modified_paths: frozenset[AccessPath]
    imported_modules: frozenset[str]
    strings: frozenset[str]
    input_names: frozenset[str]


@functools.lru_cache(maxsize=4096)
def summarize_function(code: CodeType) -> FunctionSummary:
    """Summarize a function from its source, or from its bytecode if the source is unavailable.

    Only a digest of the source is the same on every version of Python.
    """
    node = _find_function_node(code)
    if node is None:
        return _summarize_bytecode(code)
    tree = syntax.remove_inert_code(copy.deepcopy(node))
    return FunctionSummary(
        digest=syntax.compute_digest(syntax.serialize_tree(tree)),
        read_paths=frozenset(_iter_read_paths(tree)),
        modified_paths=frozenset(_iter_modified_paths(tree)),
        imported_modules=frozenset(syntax.iter_imported_modules(tree, package="")),
        strings=frozenset(syntax.iter_strings(tree)),
        input_names=find_input_file_names(tree),
    )


def _find_function_node(code: CodeType) -> ast.AST | None:
    """Find the definition that compiles to `code`.

    Line numbers cannot identify it: a line may have several lambdas, and the file may have been
    edited since it was loaded.
    """
    try:
        lines, _ = inspect.findsource(code)
        definitions = _compile_definitions("".join(lines))
    except OSError, SyntaxError, ValueError:
        return None
    instructions = _list_instructions(code)
    matches = [
        node
        for candidate, node in definitions
        if candidate.co_qualname == code.co_qualname
        and _list_instructions(candidate) == instructions
    ]
    return min(matches, key=lambda node: abs(node.lineno - code.co_firstlineno), default=None)


@functools.lru_cache(maxsize=64)
def _compile_definitions(source: str) -> list[tuple[CodeType, Any]]:
    """Return the code and the syntax tree of each function in `source`."""
    marked_tree = syntax.parse_source(source)
    node_pairs = zip(ast.walk(marked_tree), ast.walk(syntax.parse_source(source)), strict=True)
    nodes_by_line = {}
    # Each function gets a line number of its own, by which its code is recognized.
    for line, (marked_node, node) in enumerate(node_pairs, _MARKER_LINE):
        if isinstance(marked_node, _FUNCTION_NODES):
            first_node = next(iter(getattr(marked_node, "decorator_list", ())), marked_node)
            first_node.lineno = line
            first_node.end_lineno = line + 1
            nodes_by_line[line] = node
    with warnings.catch_warnings(action="ignore"):
        module_code = compile(marked_tree, "<digest>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return [
        (code, nodes_by_line[code.co_firstlineno])
        for code in iter_code_objects(module_code)
        if code.co_firstlineno in nodes_by_line
    ]


def _list_instructions(code: CodeType) -> list[str]:
    """List the operations of a function and of those within it, without positions and offsets."""
    instructions = []
    for nested_code in iter_code_objects(code):
        for instruction in dis.get_instructions(nested_code):
            operand = instruction.argval
            if isinstance(operand, CodeType) or instruction.opcode in dis.hasjump:
                operand = None
            elif isinstance(operand, frozenset):
                operand = sorted(map(repr, operand))
            if instruction.opname not in _UNSTABLE_OPERATIONS:
                instructions.append(f"{instruction.opname} {operand!r}")
    return instructions


def _summarize_bytecode(code: CodeType) -> FunctionSummary:
    read_paths = set()
    modified_paths = set()
    imported_modules = set()
    strings: set[str] = set()
    for nested_code in iter_code_objects(code):
        strings.update(value for value in nested_code.co_consts if isinstance(value, str))
        for instruction in dis.get_instructions(nested_code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                read_paths.add((instruction.argval,))
            elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                modified_paths.add((instruction.argval,))
            elif instruction.opname == "IMPORT_NAME":
                imported_modules.add(instruction.argval)
    return FunctionSummary(
        digest=syntax.compute_digest(ascii(_list_instructions(code))),
        read_paths=frozenset(read_paths),
        modified_paths=frozenset(modified_paths),
        imported_modules=frozenset(imported_modules),
        strings=frozenset(strings),
        input_names=frozenset(),
    )


def _get_access_path(node: ast.AST) -> AccessPath:
    """Return the path of an expression such as `a.b["c"]`, or an empty one for any other."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        last_item: Any = node.attr
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        last_item = node.slice.value
    else:
        return ()
    parent_path = _get_access_path(node.value)
    return (*parent_path, last_item) if parent_path else ()


def _iter_read_paths(node: ast.AST) -> Iterator[AccessPath]:
    """Yield the longest paths, so that `args.gravity` does not depend on `args.seed`."""
    if path := _get_access_path(node):
        yield path
        return
    for child in ast.iter_child_nodes(node):
        yield from _iter_read_paths(child)


def _iter_modified_paths(tree: ast.AST) -> Iterator[AccessPath]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from ((name,) for name in node.names)
        elif isinstance(node, ast.Attribute) and node.attr in _MUTATING_METHODS:
            yield _get_access_path(node.value)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield _get_access_path(node) or _get_access_path(node.value)

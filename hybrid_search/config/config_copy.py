"""A fast deep copy of OmegaConf configs.

`copy.deepcopy` runs the constructor of every node and takes as long as parsing the YAML file did.
This module copies the nodes' attributes instead, so it depends on OmegaConf's private layout.
"""

from collections import defaultdict
from typing import Any

from omegaconf import Node


def copy_config[T: Node](config: T) -> T:
    """Return an independent copy of a root config, without the results that resolvers cached."""
    return _copy_node(config, parent=None)


def _copy_node(node: Any, parent: Node | None) -> Any:
    clone = _copy_attributes(node)
    metadata = _copy_attributes(node._metadata)
    metadata.flags = dict(metadata.flags)
    metadata.resolver_cache = defaultdict(dict)
    attributes = vars(clone)
    attributes.update(_metadata=metadata, _parent=parent, _flags_cache=None)
    match attributes.get("_content"):
        case dict() as children:
            attributes["_content"] = {
                key: _copy_node(child, clone) for key, child in children.items()
            }
        case list() | tuple() as children:
            attributes["_content"] = type(children)(_copy_node(child, clone) for child in children)
        case Node() as child:  # The value of a union.
            attributes["_content"] = _copy_node(child, clone)
    return clone


def _copy_attributes(instance: Any) -> Any:
    """Return a shallow copy of `instance` without calling any of its methods."""
    clone = object.__new__(type(instance))
    vars(clone).update(vars(instance))
    return clone

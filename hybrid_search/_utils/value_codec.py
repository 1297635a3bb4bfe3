"""JSON text for a user's values, from which they are restored exactly and without unpickling.

JSON alone would turn tuples into lists and integer keys into strings, and has no arrays. Each such
value becomes an object whose only key names its type.
"""

import base64
import json
from typing import Any

import numpy as np


def encode_value(value: Any) -> str:
    """Return the text for None, a number, a string, an array, a tensor or a container of those.

    Raises:
        TypeError: If `value` contains any other object.
    """
    return json.dumps(_to_json(value), separators=(",", ":"))


def decode_value(text: str) -> Any:
    """Return a new copy of the value that `encode_value` has encoded. Tensors are on the CPU."""
    return json.loads(text, object_hook=_from_json)


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        content = base64.b64encode(value.tobytes()).decode()
        type_name = "array" if isinstance(value, np.ndarray) else "scalar"
        return {type_name: [value.dtype.str, value.shape, content]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_to_json(item) for item in value]
    if type(value) is tuple:
        return {"tuple": [_to_json(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_to_json(key), _to_json(item)] for key, item in value.items()]}
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        return {"tensor": _to_json(value.detach().cpu().numpy())}
    raise TypeError(
        f"an object of type {type(value).__name__} cannot be stored. Use None, numbers, strings, "
        "NumPy arrays and tensors, in lists, tuples and dicts"
    )


def _from_json(tagged_value: dict[str, Any]) -> Any:
    ((type_name, content),) = tagged_value.items()
    match type_name:
        case "tuple":
            return tuple(content)
        case "dict":
            return dict(content)
        case "tensor":
            import torch

            return torch.from_numpy(content)
        case _:
            dtype, shape, text = content
            array = np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
            return array if type_name == "array" else array[()]

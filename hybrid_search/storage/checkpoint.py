"""The checkpoint file format: a nested state dict in one safetensors file.

Each array is stored under its key path, joined with slashes. The rest of the state dict is JSON in
the file's header, together with the key paths of the arrays. A `Blob` is a file of its own (see
`blobs.py`), and the header has its key path and its digest.
"""

from pathlib import Path
from typing import Any

import numpy as np

from hybrid_search._utils.state import Blob, StateDict
from hybrid_search.storage.blobs import StoredBlob
from hybrid_search.storage.files import serialize_safetensors

type _KeyPath = tuple[str, ...]


def _extract_leaves(
    state: StateDict,
    parent_path: _KeyPath,
    arrays: dict[_KeyPath, np.ndarray],
    blobs: dict[_KeyPath, Blob],
) -> StateDict:
    """Move the arrays, tensors and blobs of `state` to `arrays` and `blobs`, in a copy of it."""
    json_state = {}
    for key, value in state.items():
        key_path = (*parent_path, key)
        if isinstance(value, dict):
            json_state[key] = _extract_leaves(value, key_path, arrays, blobs)
        elif isinstance(value, Blob):
            blobs[key_path] = value
        elif isinstance(value, np.ndarray):
            arrays[key_path] = value
        elif hasattr(value, "detach"):  # It is a tensor, and this package cannot import torch.
            arrays[key_path] = value.detach().cpu().numpy()
        elif isinstance(value, np.generic):
            json_state[key] = value.item()
        else:
            json_state[key] = value
    return json_state


def serialize_checkpoint(state: StateDict) -> tuple[bytes, list[Blob]]:
    """Return the content of the checkpoint file for a nested state dict, and the blobs it needs."""
    arrays: dict[_KeyPath, np.ndarray] = {}
    blobs: dict[_KeyPath, Blob] = {}
    json_state = _extract_leaves(state, (), arrays, blobs)
    values: dict[str, Any] = {"state": json_state, "array_paths": list(arrays)}
    if blobs:
        values["blobs"] = [[key_path, blob.digest] for key_path, blob in blobs.items()]
    named_arrays = {"/".join(key_path): array for key_path, array in arrays.items()}
    return serialize_safetensors(named_arrays, values), list(blobs.values())


def get_blob_digests(values: dict[str, Any]) -> set[str]:
    """Return the digests of the blobs that the JSON values of a checkpoint file refer to."""
    return {digest for _, digest in values.get("blobs", ())}


def assemble_checkpoint(
    arrays: dict[str, np.ndarray], values: dict[str, Any], blob_directory: Path
) -> StateDict:
    """Rebuild the nested state dict from the arrays and the JSON values of a checkpoint file.

    A blob's file in `blob_directory` is not read until its content is requested.
    """
    state = values["state"]
    leaves: list[tuple[_KeyPath, Any]] = [
        (key_path, arrays["/".join(key_path)]) for key_path in values["array_paths"]
    ]
    leaves += [
        (key_path, StoredBlob(blob_directory, digest))
        for key_path, digest in values.get("blobs", ())
    ]
    for key_path, leaf in leaves:
        parent = state
        for key in key_path[:-1]:
            parent = parent[key]
        parent[key_path[-1]] = leaf
    return state

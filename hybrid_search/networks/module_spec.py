"""The data from which a worker or a saved policy rebuilds a user's `torch.nn.Module`."""

import math
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import cloudpickle
import gymnasium as gym
import numpy as np

from hybrid_search._utils.imports import import_user_object
from hybrid_search.errors import ConfigError
from hybrid_search.settings.network import ChannelAxis, NetworkSettings

_STORED_ARRAY_PREFIX = "module/"
_REGISTERED_CLASSES: dict[str, type] = {}


def register_module_class(module_class: type) -> str:
    """Make a class available to `resolve_module_class` in this process, even if not importable.

    Args:
        module_class: The user's subclass of `torch.nn.Module`.

    Returns:
        The value of `network.target` that names the class.

    Raises:
        ConfigError: If `module_class` is an instance rather than a class.
    """
    if not isinstance(module_class, type):
        raise ConfigError(
            f"network is an instance of {type(module_class).__name__}. Pass the class instead."
        )
    target = f"{module_class.__module__}:{module_class.__qualname__}"
    _REGISTERED_CLASSES[target] = module_class
    return target


def resolve_module_class(target: str) -> type:
    """Return the class that a value of `network.target` names.

    Args:
        target: `module:Class`. A registered class takes precedence over an import.

    Raises:
        ConfigError: If `target` is malformed or cannot be imported.
    """
    if target in _REGISTERED_CLASSES:
        return _REGISTERED_CLASSES[target]
    if ":" not in target:
        raise ConfigError(f"network.target={target} must be written as module:Class.")
    try:
        return import_user_object(target, f"network.target={target}")
    except ConfigError as error:
        message = str(error)
        is_script_or_local_class = "__main__" in target or "<" in target
        if is_script_or_local_class:
            message += " In Python, pass the class as `network`."
        raise ConfigError(message) from None


class ModuleInputFormat(NamedTuple):
    """The form in which a module receives observations.

    Attributes:
        channel_axis: The value of `network.channel_axis`.
        is_raw: Whether `network.input_scaling` is `raw`.
        has_sb3_axes: Whether only byte images become channels-first, as in Stable-Baselines3.
            Otherwise every image does.
    """

    channel_axis: ChannelAxis | None = None
    is_raw: bool = False
    has_sb3_axes: bool = False

    @classmethod
    def from_settings(cls, network: NetworkSettings) -> Self:
        """Return the format that the `network` settings describe."""
        return cls(channel_axis=network.channel_axis, is_raw=network.input_scaling == "raw")


@dataclass(frozen=True, kw_only=True)
class ModuleSpec:
    """A user's module, without its trainable weights.

    Attributes:
        module_class: The subclass of `torch.nn.Module`.
        observation_space: The env's observation space.
        input_format: The form in which the module receives observations.
        target: The value of `network.target`.
        kwargs: The value of `network.kwargs`.
        has_typed_kwargs: Whether a list in `kwargs` is converted to the type of its parameter.
        seed: The torch seed under which the module is constructed, so that any random attribute
            other than its parameters and buffers is reproduced.
        param_shapes: The shape of each trainable weight by name, in the order in which they are
            stored in the parameter vector.
        batch_norm_sizes: The number of channels of each batch norm layer whose running statistics
            are updated, by the layer's name.
        output_size: The number of features that `forward` returns.
        reference_output: The leading outputs for fixed weights and inputs, which detect a change
            to `forward`.
        constants: The buffers and the frozen weights by name, as the constructor created them.
        unique_id: Distinguishes specs, so that a worker can reuse the module that it has built.
    """

    module_class: type = field(compare=False)
    observation_space: gym.Space = field(compare=False)
    input_format: ModuleInputFormat
    target: str
    kwargs: dict[str, Any] = field(compare=False)
    has_typed_kwargs: bool = True
    seed: int
    param_shapes: dict[str, list[int]] = field(compare=False)
    batch_norm_sizes: dict[str, int] = field(compare=False)
    output_size: int
    reference_output: list[float] = field(compare=False)
    constants: dict[str, np.ndarray] = field(compare=False)
    unique_id: str = field(default_factory=secrets.token_hex)

    @property
    def statistics_shapes(self) -> dict[str, list[int]]:
        """The shape of each running statistic by name. They are stored after the weights."""
        shapes = {}
        for layer_name, channel_count in self.batch_norm_sizes.items():
            prefix = f"{layer_name}." if layer_name else ""
            shapes[f"{prefix}running_mean"] = [channel_count]
            shapes[f"{prefix}running_var"] = [channel_count]
            shapes[f"{prefix}num_batches_tracked"] = []
        return shapes

    @property
    def weight_count(self) -> int:
        """The total number of trainable parameters."""
        return sum(map(math.prod, self.param_shapes.values()))

    @property
    def param_count(self) -> int:
        """The module's length in the parameter vector: its weights and its running statistics."""
        return self.weight_count + sum(map(math.prod, self.statistics_shapes.values()))

    def __getstate__(self) -> bytes:
        """Serialize with cloudpickle, because a worker cannot import a class from a script."""
        return cloudpickle.dumps(self.__dict__)

    def __setstate__(self, state: bytes) -> None:
        """Restore the result of `__getstate__`."""
        self.__dict__.update(cloudpickle.loads(state))

    def to_stored(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Convert to the form that policies and checkpoints store.

        Returns:
            The constants under keys that start with "module/", and JSON-compatible metadata.
        """
        arrays = {_STORED_ARRAY_PREFIX + name: array for name, array in self.constants.items()}
        metadata = {
            "target": self.target,
            "has_typed_kwargs": self.has_typed_kwargs,
            "seed": self.seed,
            "shapes": self.param_shapes,
            "outputs": self.output_size,
            "answer": self.reference_output,
            "input_format": self.input_format._asdict(),
            "batch_norm": list(self.batch_norm_sizes.items()),
        }
        return arrays, metadata

    @classmethod
    def from_stored(
        cls,
        arrays: dict[str, np.ndarray],
        metadata: dict[str, Any],
        observation_space: gym.Space,
        kwargs: dict[str, Any],
        module_class: type | None = None,
    ) -> Self:
        """Restore a spec from the result of `to_stored`.

        Args:
            arrays: The stored arrays. Keys that do not start with "module/" are ignored.
            metadata: The stored metadata.
            observation_space: The env's observation space.
            kwargs: The value of `network.kwargs`.
            module_class: The class to use. By default it is resolved from the stored target.

        Returns:
            The spec.

        Raises:
            ConfigError: If `module_class` is None and the stored target cannot be imported.
        """
        constants = {
            key.removeprefix(_STORED_ARRAY_PREFIX): array
            for key, array in arrays.items()
            if key.startswith(_STORED_ARRAY_PREFIX)
        }
        return cls(
            module_class=module_class or resolve_module_class(metadata["target"]),
            observation_space=observation_space,
            input_format=ModuleInputFormat(**metadata.get("input_format", {})),
            target=metadata["target"],
            kwargs=kwargs,
            has_typed_kwargs=metadata.get("has_typed_kwargs", False),
            seed=metadata["seed"],
            param_shapes=metadata["shapes"],
            batch_norm_sizes=dict(metadata.get("batch_norm", [])),
            output_size=metadata["outputs"],
            reference_output=metadata["answer"],
            constants=constants,
        )

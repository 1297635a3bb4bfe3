"""Makes reused Box2D envs deterministic by replacing a world whenever it becomes empty.

A world keeps the free list of its collision tree when its bodies are destroyed. The next episode's
contacts are then solved in a different order, and the same seed and actions give a different
return.
"""

import sys
from typing import Any

import gymnasium as gym

_WORLD_ATTRIBUTES = (
    "gravity",
    "allowSleeping",
    "autoClearForces",
    "continuousPhysics",
    "warmStarting",
    "subStepping",
    "contactListener",
    "contactFilter",
    "destructionListener",
    "renderer",
)


def install_world_reset(env: gym.Env) -> None:
    """Patch `DestroyBody` on each Box2D world of `env` so that an empty world is replaced."""
    box2d = sys.modules.get("Box2D")
    if not box2d:
        return
    for attribute in vars(env.unwrapped).values():
        if isinstance(attribute, box2d.b2World):
            attribute.DestroyBody = _WorldResetter(attribute, box2d.b2World).destroy_body


class _WorldResetter:
    """Destroys the bodies of one world, and replaces its native world after the last one."""

    def __init__(self, world: Any, world_type: Any) -> None:
        self._world = world
        self._world_type = world_type
        self._previous_world: Any = None

    def destroy_body(self, body: Any) -> None:
        world = self._world
        type(world).DestroyBody(world, body)
        if not world.bodyCount:
            self._replace_native_world()

    def _replace_native_world(self) -> None:
        world = self._world
        attributes = {name: getattr(world, name) for name in _WORLD_ATTRIBUTES}
        # The native pointers are swapped, so every reference to `world` stays valid. The other
        # Python object then owns the emptied native world until the next replacement.
        self._previous_world = self._world_type()
        new_pointer = self._previous_world.this
        old_pointer = world.this
        world.this = new_pointer
        self._previous_world.this = old_pointer
        for name, value in attributes.items():
            if value is not None:
                setattr(world, name, value)

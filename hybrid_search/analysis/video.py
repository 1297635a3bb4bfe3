"""Records a video of a policy in its env."""

import ctypes.util
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np

from hybrid_search._utils.imports import import_extra
from hybrid_search._utils.processes import Worker
from hybrid_search._utils.working_directory import enter_working_directory
from hybrid_search.analysis.playback import Playback, PlaybackEnv, check_env_compatibility
from hybrid_search.analysis.policy_sources import LoadedPolicy, TrainedPolicy
from hybrid_search.envs.actions import create_action_converter
from hybrid_search.envs.descriptor import FALLBACK_TIME_LIMIT
from hybrid_search.envs.factory import get_time_limit
from hybrid_search.envs.masks import MaskReader
from hybrid_search.envs.probe import MAX_EPISODE_STEPS
from hybrid_search.errors import ConfigError, InfrastructureError, format_error
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.rollouts.function_episodes import seed_global_generators
from hybrid_search.rollouts.function_policy import FunctionPolicy
from hybrid_search.settings.env import EnvSettings
from hybrid_search.storage.files import translate_write_errors
from hybrid_search.storage.policy_env import create_evaluation_env
from hybrid_search.storage.run_directory import RunDirectory

_DEFAULT_FPS = 30
_MAX_GIF_FPS = 50
"""Browsers slow down a GIF with a higher frame rate."""
_MAX_GIF_FRAMES = 500
"""A GIF is assembled in memory, so frames of a longer episode are skipped."""
_MISSING_RENDERER_HINT = (
    "Without a display, MuJoCo needs EGL or OSMesa (Debian's libegl1 with a driver, or libosmesa6)."
)


def record_video(run_directory: RunDirectory, video_path: Path) -> float:
    """Record a run's policy on its first final episode, as `record_playback` does."""
    run = TrainedPolicy.load(run_directory.path)
    return record_playback(Playback(run, PlaybackEnv.from_run(run), run.config["seed"]), video_path)


def record_playback(playback: Playback, video_path: Path) -> float:
    """Record the first episode of a playback. No display is needed.

    Args:
        playback: The policy, its env and its seed.
        video_path: The `.mp4` or `.gif` file to write.

    Returns:
        The episode's return.

    Raises:
        ConfigError: If the suffix of `video_path` is unsupported, or the env cannot render.
    """
    if video_path.suffix.lower() not in (".mp4", ".gif"):
        raise ConfigError(f"--video {video_path} must end in .mp4 or .gif.")
    # A renderer that lacks its drivers often aborts the process, so it runs in a worker.
    with closing(Worker(_FrameRecorder)) as worker:
        try:
            return worker.call_method(
                "record_episode",
                cloudpickle.dumps(playback),
                playback.env.working_directory,
                video_path.absolute(),
            )
        except InfrastructureError as error:
            raise ConfigError(
                f"the video could not be recorded: {error}. {_MISSING_RENDERER_HINT}"
            ) from None


class _VideoEncoding(NamedTuple):
    """The options of imageio's writer, and the number of env steps per frame."""

    writer_options: dict[str, Any]
    frame_stride: int


class _Transition(NamedTuple):
    reward: float
    is_last: bool


def _configure_headless_rendering() -> None:
    """Select renderers that need no display. MuJoCo and pygame read these variables on import."""
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform == "linux" and not has_display:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        for renderer, library in (("osmesa", "OSMesa"), ("egl", "EGL")):
            if ctypes.util.find_library(library):
                os.environ.setdefault("MUJOCO_GL", renderer)


def _check_render_mode(settings: EnvSettings) -> None:
    with create_evaluation_env(settings, None, {}) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise ConfigError(f"{settings.id} cannot be recorded: it has no rgb_array render mode.")


def _render_frame(env: gym.Env) -> Any:
    try:
        return env.render()
    except Exception as error:
        hint = f" {_MISSING_RENDERER_HINT}" if "mujoco" in sys.modules else ""
        raise ConfigError(f"env.render() failed: {format_error(error)}.{hint}") from None


def _select_encoding(video_path: Path, fps: float, time_limit: int) -> _VideoEncoding:
    if video_path.suffix.lower() == ".mp4":
        mp4_options = {"fps": fps, "macro_block_size": 2, "ffmpeg_log_level": "error"}
        return _VideoEncoding(mp4_options, frame_stride=1)
    expected_steps = min(time_limit, FALLBACK_TIME_LIMIT)
    frame_stride = math.ceil(max(fps / _MAX_GIF_FPS, expected_steps / _MAX_GIF_FRAMES))
    frame_milliseconds = 1000 * frame_stride / fps
    return _VideoEncoding({"duration": frame_milliseconds, "loop": 0}, frame_stride)


def _create_action_function(
    policy: LoadedPolicy, env_id: str, env: gym.Env, *, has_action_mask: bool
) -> Callable[[Any, Any], Any]:
    """Return a function from an observation and a mask to an action, for a new episode."""
    if isinstance(policy, TrainedPolicy):
        spaces = (env.observation_space, env.action_space)
        check_env_compatibility(policy.policy, env_id, spaces, has_action_mask=has_action_mask)
        return policy.policy
    function_policy = FunctionPolicy(policy.function, env.action_space, policy.name)
    function_policy.reset()
    convert_action = create_action_converter(env.action_space)
    return lambda *inputs: convert_action(function_policy.compute_flat_action(*inputs))


class _Episode:
    """One episode of a playback, which the constructor starts by resetting `env`."""

    def __init__(self, playback: Playback, settings: EnvSettings, env: gym.Env, seed: int) -> None:
        self._env = env
        self._observation, self._info = env.reset(seed=seed)
        self._mask_reader = MaskReader(env, enabled=settings.use_masks)
        first_mask = self._mask_reader.read_reset_mask(self._observation, self._info)
        self._compute_action = _create_action_function(
            playback.policy, settings.id, env, has_action_mask=first_mask is not None
        )
        self.time_limit = get_time_limit(env) or playback.env.truncate_at or MAX_EPISODE_STEPS

    def iter_transitions(self) -> Iterator[_Transition]:
        """Step the env until the episode ends, yielding after each step."""
        for step in range(1, self.time_limit + 1):
            mask = self._mask_reader.read_step_mask(self._observation, self._info)
            action = self._compute_action(self._observation, mask)
            self._observation, reward, terminated, truncated, self._info = self._env.step(action)
            is_last = bool(terminated or truncated or step == self.time_limit)
            yield _Transition(np.asarray(reward).item(), is_last)
            if is_last:
                return


class _FrameRecorder:
    """The object in the worker process that renders and encodes the frames."""

    def record_episode(
        self, pickled_playback: bytes, working_directory: Path | None, video_path: Path
    ) -> float:
        """Implement `record_playback`. Unpickling may import a renderer, so it comes second."""
        _configure_headless_rendering()
        with enter_working_directory(working_directory):
            return self._record_frames(pickle.loads(pickled_playback), video_path)

    def _record_frames(self, playback: Playback, video_path: Path) -> float:
        settings = playback.env.resolve_settings()
        _check_render_mode(settings)
        imageio = import_extra("imageio.v2", "video", "Recording a video")
        import_extra("imageio_ffmpeg", "video", "Recording a video")

        seed = int(sample_final_seeds(playback.seed, 1)[0])
        with (
            create_evaluation_env(settings, None, {"render_mode": "rgb_array"}) as env,
            seed_global_generators(seed),
        ):
            episode = _Episode(playback, settings, env, seed)
            fps = env.metadata.get("render_fps") or _DEFAULT_FPS
            encoding = _select_encoding(video_path, fps, episode.time_limit)
            first_frame = _render_frame(env)
            episode_return = 0.0
            with translate_write_errors(video_path):
                video_path.parent.mkdir(parents=True, exist_ok=True)
                # Without this, only the encoder's process would detect an unwritable path.
                video_path.touch()
                with imageio.get_writer(video_path, **encoding.writer_options) as writer:
                    writer.append_data(first_frame)
                    for step, transition in enumerate(episode.iter_transitions(), 1):
                        episode_return += transition.reward
                        if transition.is_last or step % encoding.frame_stride == 0:
                            writer.append_data(_render_frame(env))
        return episode_return

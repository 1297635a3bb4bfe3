"""Which observations count as images, and how a CNN trains on them."""

import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import compose_settings, create_context_from_settings, create_operators, train_quickly

from hybrid_search.envs.images import get_image_axes
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory

IMAGE_ENV = "env.id=rich_envs:PixelLocation-v0"


@pytest.mark.parametrize(
    ("shape", "dtype", "height_width_channels"),
    [
        ((210, 160, 3), "uint8", (210, 160, 3)),
        ((3, 210, 160), "uint8", (210, 160, 3)),
        ((4, 84, 84), "float32", (84, 84, 4)),
        ((4, 84, 84, 3), "uint8", (84, 84, 12)),
        ((4, 3, 84, 84), "uint8", (84, 84, 12)),
        ((8, 8, 111), "bool", (8, 8, 111)),
        ((17, 9, 9), "float32", (9, 9, 17)),
        ((10, 10, 10), "bool", (10, 10, 10)),
        ((12, 6, 7), "uint8", (6, 7, 12)),
        ((6, 7, 12), "uint8", (6, 7, 12)),
        ((20, 10, 7), "uint8", (20, 10, 7)),
        ((4, 6, 40), "uint8", (6, 40, 4)),
        ((6, 7), "int64", (6, 7, 1)),
    ],
)
def test_image_axes_are_detected(shape, dtype, height_width_channels):
    space = Box(0, 1, shape, np.dtype(dtype))
    layout = ObservationLayout.from_space(space, keep_images=True, channel_axis="auto")
    assert [image.height_width_channels for image in layout.images] == [height_width_channels]
    assert (layout.pixel_dtype == "uint8") == (dtype in ("uint8", "bool"))


@pytest.mark.parametrize(
    ("channel_axis", "axes"), [("first", (1, 2, 0)), ("last", (0, 1, 2)), (None, (0, 1, 2))]
)
def test_channel_axis_setting_overrides_the_detection(channel_axis, axes):
    assert get_image_axes(Box(0, 1, (12, 6, 7)), channel_axis) == axes


@pytest.mark.parametrize(
    ("shape", "dtype"), [((5, 5), "float32"), ((4, 128), "uint8"), ((3, 3, 2), "uint8")]
)
def test_float_matrix_or_small_grid_is_not_an_image(shape, dtype):
    assert get_image_axes(Box(0, 1, shape, np.dtype(dtype))) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "height_axis", "dtype"), [("[6,7,2]", 0, "uint8"), ("[2,6,7]", 1, "float32")]
)
def test_image_env_selects_the_cnn_preset_and_is_solved(shape, height_axis, dtype, caplog):
    overrides = [
        IMAGE_ENV,
        f"env.kwargs={{shape:{shape},height_axis:{height_axis},dtype:{dtype}}}",
        "stop.max_iterations=8",
        "eval.final_episodes=50",
    ]
    result = train_quickly("ppo", "gym", *overrides, "algo.batch_size=64")
    assert result.summary["final_return"] == 1

    cnn_config = compose_settings("algo=ppo", "network=cnn", *overrides).to_dict()
    stored_config = RunDirectory(result.folder).read_config()
    assert stored_config["network"] == cnn_config["network"]
    assert stored_config["algo"] == cnn_config["algo"] | {"batch_size": 64}

    rerun = train_quickly("ppo", "gym", *overrides, "algo.batch_size=64", run_dir=result.folder)
    assert rerun.summary == result.summary
    assert "Keeping" not in caplog.text

    mlp_result = train_quickly("es", "gym", *overrides, "network=mlp", "stop.max_iterations=1")
    assert mlp_result.policy.architecture.is_mlp


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [1, 2])
def test_peak_memory_is_close_to_the_raw_pixels_of_one_rollout(worker_count):
    settings = compose_settings(
        IMAGE_ENV,
        "env.kwargs.shape=[4,84,84]",
        "algo=ppo",
        "algo.horizon=64",
        "algo.epochs=1",
        "network=cnn",
        "network.convolutions=[[8,8,8]]",
        f"workers={worker_count}",
    )
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        learner = operators.refiner(settings.algo, 1)
        params = operators.initial_parameters()
        learner.train(params)
        tracemalloc.start()
        learner.train(params, iterations=2)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    rollout_bytes = settings.algo.num_envs * settings.algo.horizon * 4 * 84 * 84
    assert 1 < peak_bytes / rollout_bytes < 1.5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.id=rich_envs:CueRecall-v0", "network=cnn"], "no image"),
        ([IMAGE_ENV, "network.convolutions=[[8,7,1]]"], "kernel of size 7 exceeds its 6×7 input"),
        ([IMAGE_ENV, "network.convolutions=[[8,3]]"], "channels,kernel,stride"),
        ([IMAGE_ENV, "env.kwargs.pixel_value=0.5"], "does not match its declared space"),
    ],
)
def test_mismatch_between_network_and_images_is_rejected(overrides, message):
    with pytest.raises(ConfigError, match=message):
        train_quickly("ppo", "gym", *overrides, "stop.max_iterations=1")

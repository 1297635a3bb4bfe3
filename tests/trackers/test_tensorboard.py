"""The TensorBoard tracker, read back from its event files."""

from helpers import train_quickly
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata


def test_each_step_is_logged_once_after_resume():
    for iteration_count in (2, 4):
        budget = f"stop.max_iterations={iteration_count}"
        result = train_quickly("es", "cartpole", "tracker=tensorboard", budget, run_dir="run")
    events = EventAccumulator("run/tensorboard").Reload().Scalars("eval/return")
    expected_points = [(row["env_steps"], row["eval_return"]) for row in result.metrics]
    assert [(event.step, event.value) for event in events] == expected_points


def test_scalars_are_grouped_and_hyperparameters_are_in_the_same_run():
    overrides = ["tracker=tensorboard", "stop.max_iterations=1", "network.hidden=[4,3]"]
    train_quickly("es", "cartpole", *overrides, "algo.sigma2=0.25", run_dir="run")
    events = EventAccumulator("run/tensorboard").Reload()
    tags = events.Tags()["scalars"]
    assert {tag.partition("/")[0] for tag in tags} == {"train", "eval"}
    assert {"eval/return", "eval/final_return", "train/population_mean"} <= set(tags)
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hyperparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hyperparams["algo.sigma2"].number_value == 0.25
    assert hyperparams["network.hidden"].string_value == "[4,3]"

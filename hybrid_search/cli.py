"""The `hybrid-search` command.

Each subcommand imports what it needs, so that `--help` responds at once.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hybrid_search._utils.console import configure_process
from hybrid_search.errors import ConfigError, exit_on_error

type _Handler = Callable[[argparse.Namespace], None]

_DEFAULT_EVAL_EPISODES = 100
_DESCRIPTION = "Train, tune and compare PPO, evolution strategies and their hybrids."
_EXAMPLES = """\
examples:
  hybrid-search train algo=ppo env=Pendulum-v1 hydra.run.dir=outputs/pendulum
  hybrid-search eval outputs/pendulum
  hybrid-search eval outputs/pendulum my_module:controller env.kwargs.g=8,10,12
  hybrid-search sweep algo=ppo,es env=Pendulum-v1 seeds=5
  hybrid-search tune algo=ppo env=Pendulum-v1 hydra.sweeper.timeout=600

`hybrid-search COMMAND --help` lists the arguments of a command."""


class _HydraCommand(NamedTuple):
    """A subcommand that passes `flags` and then its own arguments to `hybrid_search.run`."""

    flags: tuple[str, ...]
    summary: str


_HYDRA_COMMANDS = {
    "train": _HydraCommand((), "train one policy"),
    "sweep": _HydraCommand(("-m",), "train every combination of settings, on several seeds"),
    "tune": _HydraCommand(("-cn", "tune"), "search for the best hyperparameters"),
}


def _run_hydra_entry_point(arguments: Sequence[str]) -> None:
    """Do what `python -m hybrid_search.run` does with `arguments`."""
    from hybrid_search import run
    from hybrid_search._utils.imports import add_cwd_to_sys_path

    add_cwd_to_sys_path()  # `python -m` does this, and a console script does not.
    original_argv = sys.argv
    sys.argv = [original_argv[0], *arguments]
    try:
        run.main()
    finally:
        sys.argv = original_argv


def _run_resume(args: argparse.Namespace) -> None:
    directory = args.directory
    if (directory / "sweep.json").exists() or any(directory.glob("trial-*/seed-*")):
        _resume_sweep(directory, args.overrides)
    else:
        _resume_run(directory, args.overrides)


def _resume_sweep(directory: Path, overrides: list[str]) -> None:
    from hybrid_search.sweep.plugins import install_plugins, prepare_workers

    # The workers' fork server starts first, so that it imports torch during the imports below.
    prepare_workers()
    install_plugins()
    from hybrid_search.sweep.commands import resume_sweep

    resume_sweep(directory, overrides)


def _resume_run(directory: Path, overrides: list[str]) -> None:
    from hybrid_search.config.compose import apply_overrides, resolve_task_values
    from hybrid_search.config.overrides import complete_overrides
    from hybrid_search.config.validation import parse_run_settings
    from hybrid_search.storage.run_directory import RunDirectory
    from hybrid_search.training.code_guard import enter_run_context
    from hybrid_search.training.runner import run_training
    from hybrid_search.training.summary_text import format_result

    run_directory = RunDirectory(directory.absolute())
    completed_overrides = complete_overrides(overrides, imply_groups=False)
    config = apply_overrides(run_directory.read_config(), completed_overrides)
    with enter_run_context(run_directory):
        settings = parse_run_settings(resolve_task_values(config))
        print(format_result(run_training(settings, run_directory)))


def _run_eval(args: argparse.Namespace) -> None:
    from hybrid_search.training.policy_commands import run_eval_command

    run_eval_command(
        args.overrides,
        best=args.best,
        seed=args.seed,
        wrap_functions=args.wrap_functions,
        episode_count=args.episodes,
        worker_count=args.workers,
        baseline=args.baseline,
        metrics=args.metrics,
        output_directory=args.out,
    )


def _run_play(args: argparse.Namespace) -> None:
    from hybrid_search.training.policy_commands import run_play_command

    run_play_command(
        args.overrides,
        best=args.best,
        seed=args.seed,
        wrap_functions=args.wrap_functions,
        video_path=args.video,
    )


def _run_export(args: argparse.Namespace) -> None:
    from hybrid_search.training.policy_commands import run_export_command

    run_export_command(args.directory, best=args.best, model_path=args.model_path)


def _run_report(args: argparse.Namespace) -> None:
    from hybrid_search.analysis.report.writer import write_report

    try:
        ranges = {task: (float(low), float(high)) for task, low, high in args.ranges}
    except ValueError as error:
        raise ConfigError(f"--range takes a task and two numbers: {error}.") from None
    report_path = write_report(
        *args.sources,
        out=args.out,
        axes=args.axes or ["steps", "seconds"],
        show=args.show,
        rename=dict(args.rename),
        baseline=args.baseline,
        metric=args.metric,
        lower_is_better=args.lower_is_better,
        ranges=ranges,
        plots=args.plots,
        band=args.band,
        columns=args.columns,
        wrap_functions=args.wrap_functions,
    )
    print(report_path)


def _run_status(args: argparse.Namespace) -> None:
    from hybrid_search.analysis.status import format_status

    print(format_status(args.directory))


def _run_upload(args: argparse.Namespace) -> None:
    from hybrid_search.trackers.wandb import upload_runs

    tracker_options = {key: getattr(args, key) for key in ("project", "entity", "tags", "video")}
    for run_path, outcome in upload_runs(args.directories, tracker_options):
        print(f"{outcome}: {run_path}")


def _run_dashboard(args: argparse.Namespace) -> None:
    from hybrid_search.trackers.dashboard import create_dashboard

    print(create_dashboard(args.project, args.entity))


def _run_settings(args: argparse.Namespace) -> None:
    from hybrid_search.settings_docs import generate_settings_docs

    print(generate_settings_docs(), end="")


def _create_int_parser(minimum: int) -> Callable[[str], int]:
    """Return an argparse type for integers of at least `minimum`."""

    def parse_int(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text} is not an integer") from None
        if value < minimum:
            raise argparse.ArgumentTypeError(f"{text} is below {minimum}")
        return value

    return parse_int


def _add_wrap_functions_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wrap-functions",
        action="store_true",
        help="give a function the env with the run's env.wrappers, not the bare env",
    )


def _add_playback_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="+",
        metavar="POLICY|OVERRIDE",
        help="a run, a policy file, a directory of runs or module:function; "
        "or a change to the env, such as env.kwargs.g=5",
    )
    parser.add_argument("--seed", type=_create_int_parser(0), help="default: the run's seed")
    _add_best_flags(parser)
    _add_wrap_functions_flag(parser)


def _add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--episodes",
        type=_create_int_parser(1),
        default=_DEFAULT_EVAL_EPISODES,
        help="for each policy in each condition (default: %(default)s)",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="write CSV files and a figure")
    parser.add_argument(
        "--baseline", metavar="LABEL", help="default: the first function, or else the first policy"
    )
    parser.add_argument(
        "--metric",
        dest="metrics",
        action="append",
        default=[],
        metavar="NAME",
        help="an info metric to print and plot, such as cost_max; may be repeated",
    )
    parser.add_argument("--workers", type=_create_int_parser(1), help="default: all cores")


def _add_best_flags(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--best", action="store_const", const=True, help="use the run's best policy (the default)"
    )
    choice.add_argument(
        "--last", dest="best", action="store_const", const=False, help="use the run's last policy"
    )


def _add_wandb_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--project", help="default: WANDB_PROJECT, or hybrid-search")
    parser.add_argument("--entity", help="default: WANDB_ENTITY, or your default entity")


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="DIR",
        help="runs, sweeps, outputs of `eval --out`, or module:function",
    )
    parser.add_argument("--out", type=Path, default=Path("report"), help="default: ./report")
    parser.add_argument(
        "--axis",
        dest="axes",
        action="append",
        choices=["steps", "seconds", "iterations"],
        help="what to plot returns against; may be repeated (default: steps and seconds)",
    )
    parser.add_argument(
        "--show",
        action="append",
        default=[],
        metavar="LABEL",
        help="only these, in this order; * is a wildcard",
    )
    parser.add_argument(
        "--rename",
        action="append",
        default=[],
        nargs=2,
        metavar=("LABEL", "NAME"),
        help="may be repeated",
    )
    parser.add_argument(
        "--baseline", metavar="LABEL", help="default: ppo, or else the first configuration"
    )
    parser.add_argument(
        "--metric", default="final_return", help="such as return_auc or info.is_success"
    )
    parser.add_argument("--lower-is-better", action="store_true", help="for a metric from info")
    parser.add_argument(
        "--range",
        dest="ranges",
        action="append",
        default=[],
        nargs=3,
        metavar=("TASK", "ZERO", "ONE"),
        help="the scores that count as 0 and 1 across tasks",
    )
    parser.add_argument(
        "--plot",
        dest="plots",
        action="append",
        default=[],
        metavar="NAME",
        help="a logged metric to plot, such as entropy or 'eval_info/*'; may be repeated",
    )
    parser.add_argument(
        "--band",
        default="ci",
        choices=["ci", "se", "std", "iqr", "range", "none"],
        help="the band around mean curves (default: ci, the 95%% confidence interval)",
    )
    parser.add_argument(
        "--column",
        dest="columns",
        action="append",
        default=[],
        metavar="NAME",
        help="a column of the summary table, such as info.cost_sum; may be repeated",
    )
    _add_wrap_functions_flag(parser)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hybrid-search",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, hydra_command in _HYDRA_COMMANDS.items():
        # This only lists the command. `main` passes its arguments to Hydra unparsed.
        subparsers.add_parser(name, help=hydra_command.summary)

    def add_command(name: str, handler: _Handler, summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(handler=handler)
        return subparser

    command = add_command("status", _run_status, "show the state of a run or a sweep")
    command.add_argument("directory", type=Path, metavar="DIR", help="a run, a sweep or several")

    command = add_command(
        "resume", _run_resume, "continue a run or a sweep, or give a run another budget"
    )
    command.add_argument("directory", type=Path, metavar="DIR", help="a run or a sweep")
    command.add_argument("overrides", nargs="*", help="such as stop.max_env_steps=2e6")

    command = add_command("eval", _run_eval, "evaluate policies in one or several conditions")
    _add_playback_arguments(command)
    _add_eval_arguments(command)

    command = add_command("play", _run_play, "record a video of one episode, without a display")
    _add_playback_arguments(command)
    command.add_argument("--video", type=Path, help="an .mp4 or .gif (default: DIR/episode.mp4)")

    command = add_command("export", _run_export, "write a run's policy as an ONNX model")
    command.add_argument(
        "directory", type=Path, metavar="DIR", help="a run directory, or a policy file in it"
    )
    _add_best_flags(command)
    command.add_argument("model_path", type=Path, metavar="FILE.onnx")

    command = add_command("report", _run_report, "compare runs and sweeps on one HTML page")
    _add_report_arguments(command)

    command = add_command("upload", _run_upload, "send finished runs to W&B")
    command.add_argument("directories", type=Path, nargs="+", metavar="DIR", help="runs or sweeps")
    command.add_argument("--tag", dest="tags", action="append", default=[], metavar="TAG")
    command.add_argument("--video", action="store_true", help="also record a video of each policy")
    _add_wandb_arguments(command)

    command = add_command("dashboard", _run_dashboard, "create a W&B workspace for the runs")
    _add_wandb_arguments(command)

    add_command("settings", _run_settings, "explain every setting")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand, and exit with a nonzero status if it fails.

    Args:
        argv: The arguments. If None, they are those of this process, whose output streams are
            then configured too.
    """
    arguments = sys.argv[1:] if argv is None else list(argv)
    if arguments and arguments[0] in _HYDRA_COMMANDS:
        command_name, *hydra_arguments = arguments
        _run_hydra_entry_point([*_HYDRA_COMMANDS[command_name].flags, *hydra_arguments])
        return
    if argv is None:
        configure_process()
    parser = _build_parser()
    # Overrides may follow options, at which point argparse has already parsed their list as empty.
    args, extra_args = parser.parse_known_args(arguments)
    has_unknown_option = any(argument.startswith("-") for argument in extra_args)
    if has_unknown_option or (extra_args and "overrides" not in args):
        parser.error(f"unrecognized arguments: {' '.join(extra_args)}")
    args.overrides = [*getattr(args, "overrides", ()), *extra_args]
    with exit_on_error():
        args.handler(args)

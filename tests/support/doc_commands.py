"""Runs the shell commands of a documentation page, in order, on a small budget."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from helpers import ROOT
from sweep_helpers import check_exit_status, run_in_process

from hybrid_search import cli, run

SKIPPED_COMMAND_PATTERN = re.compile(
    r"cluster=|slurm|ale_py:|password|tracker=wandb|\b(upload|dashboard)\b"
)
"""These commands need a service, a package or a secret. Other tests cover them."""
SMALL_RUN_SETTINGS = {"stop.max_iterations": 2, "eval.final_episodes": 2, "eval.episodes": 1}
SMALL_TUNING_SETTINGS = {"hydra.sweeper.n_trials": 3, "seeds": 2, "hydra.sweeper.holdout_seeds": 2}
USER_ENV_SOURCE = """import gymnasium as gym
gym.register("MyEnv-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=20)
"""


def extract_commands(page):
    """Return the arguments of each command in the page's `sh` code blocks."""
    code_blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    lines = "\n".join(code_blocks).replace("\\\n", "").splitlines()
    commands = (
        shlex.split(line, comments=True)
        for line in lines
        if not SKIPPED_COMMAND_PATTERN.search(line)
    )
    return [arguments for arguments in commands if arguments]


def reduce_budget(arguments):
    """Return the arguments of a training command with overrides that make it quick."""
    small_settings = dict(SMALL_RUN_SETTINGS)
    if "tune" in arguments:
        small_settings |= SMALL_TUNING_SETTINGS
    elif "seeds=5" in arguments or re.search(r"-cn \w+_", " ".join(arguments)):
        small_settings["seeds"] = 1
    replaced_keys = {*small_settings, "hydra.sweeper.timeout"}
    retained_arguments = [
        argument.replace("range(5)", "0")
        for argument in arguments
        if argument.partition("=")[0] not in replaced_keys
    ]
    return [*retained_arguments, *(f"{key}={value}" for key, value in small_settings.items())]


def run_page(page, directory=None):
    """Run a page's commands, and return how many ran.

    The placeholder `DIR` stands for `directory` or, without it, for the page's first sweep.
    """
    Path("my_module.py").write_text(USER_ENV_SOURCE)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("outputs"))
    root = Path.cwd()
    command_count = 0
    for arguments in extract_commands(page):
        if directory:
            arguments = [argument.replace("DIR", str(directory)) for argument in arguments]
        match arguments:
            case ["cd", path]:
                os.chdir(root / path)
                continue
            case ["python", script] if Path(script).exists():
                subprocess.run([sys.executable, script], check=True)
                continue
            case ["python", "-m", "hybrid_search.run", *overrides]:
                process = run_in_process(run.main, reduce_budget(overrides))
            case ["hybrid-search", "train" | "sweep" | "tune", *_]:
                process = run_in_process(partial(cli.main, reduce_budget(arguments[1:])), arguments)
            case ["hybrid-search", *cli_arguments]:
                process = run_in_process(partial(cli.main, cli_arguments), arguments)
            case _:
                continue
        check_exit_status(process, 0)
        command_count += 1
        sweep_directories = re.findall("sweep directory: (.*)", process.stdout)
        if sweep_directories and not directory:
            directory = sweep_directories[0]
    return command_count

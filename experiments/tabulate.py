"""Prints a CSV row for each run below a directory: python -m experiments.tabulate DIR"""

import sys
from pathlib import Path

from hybrid_search.analysis.loading.discovery import find_run_directories
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.analysis.tables import to_csv
from hybrid_search.storage.run_directory import RunDirectory


def get_network_name(run: Run) -> str:
    network = RunDirectory(run.path).read_config()["network"]
    if network["gru_hidden_size"]:
        return "gru"
    return "cnn" if network["convolutions"] else "mlp"


def create_row(run: Run) -> dict[str, object]:
    summary = run.summary or {}
    row = {
        "env": run.settings["env.id"].rpartition(":")[2],
        "network": get_network_name(run),
        "seed": run.settings["seed"],
    }
    return row | {key: summary.get(key) for key in ("env_steps", "final_return", "best_return")}


if __name__ == "__main__":
    runs = map(Run.load, find_run_directories([Path(sys.argv[1])]))
    print(to_csv([create_row(run) for run in runs]), end="")

"""Algorithms that users write, as docs/guides/extending.md describes them."""

import shutil

import numpy as np
import pytest
from helpers import ROOT, read_run_output, read_training_output, run_command, train_quickly

from hybrid_search import Algorithm, register
from hybrid_search.algorithms.es import Es
from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.errors import ConfigError
from hybrid_search.settings.algo import RecombineSettings


class DecayingEs(Algorithm):
    """ES whose update decays, with a scalar and an array in its own state dict."""

    Settings = RecombineSettings

    def setup(self):
        self.strategy = self.operators.strategy(self.settings)
        self.update_scale = 1.0
        self.best_fitness = np.zeros(0)

    def iterate(self, mean):
        population = self.strategy.ask(mean)
        fitness = self.operators.score(population, self.settings)
        self.update_scale *= 0.5
        self.best_fitness = np.append(self.best_fitness, fitness.max())
        self.operators.log(mean_best_fitness=self.best_fitness.mean())
        return mean + self.update_scale * (self.strategy.tell(mean, population, fitness) - mean)

    def state_dict(self):
        return {"update_scale": self.update_scale, "history": {"fitness": self.best_fitness}}

    def load_state_dict(self, state):
        self.update_scale = state["update_scale"]
        self.best_fitness = state["history"]["fitness"]


def test_algorithm_with_state_dict_resumes_exactly(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "decaying_es", DecayingEs)
    overrides = ["algo.name=decaying_es", "algo.population=4", "env.max_episode_steps=9"]
    overrides += ["optimizer.schedule=null"]
    uninterrupted = train_quickly("es", "pendulum", *overrides, "stop.max_iterations=5")
    for iteration_count in (2, 5):
        budget = f"stop.max_iterations={iteration_count}"
        train_quickly("es", "pendulum", *overrides, budget, run_dir="extended")
    assert read_training_output("extended") == read_training_output(uninterrupted.folder)


def test_resume_with_an_additional_operator_is_rejected(monkeypatch):
    class TwoStrategyEs(DecayingEs):
        def setup(self):
            super().setup()
            self.second_strategy = self.operators.strategy(self.settings)

    overrides = ["algo.name=decaying_es", "algo.population=4", "env.max_episode_steps=9"]
    monkeypatch.setitem(ALGORITHMS, "decaying_es", DecayingEs)
    train_quickly("es", "pendulum", *overrides, "stop.max_iterations=1", run_dir="run")
    monkeypatch.setitem(ALGORITHMS, "decaying_es", TwoStrategyEs)
    with pytest.raises(ConfigError, match=r"no optimizer for strategy\.1"):
        train_quickly("es", "pendulum", *overrides, "stop.max_iterations=2", run_dir="run")


def test_name_registered_by_another_module_is_rejected():
    with pytest.raises(ConfigError, match="has already registered"):
        register("es")(type("CustomEs", (Es,), {"__module__": "custom_module"}))


@pytest.mark.slow
def test_example_algorithm_learns_from_working_directory(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    assert run_command("algo=elite_es", "env=cartpole", "hydra.run.dir=run").returncode == 0
    output = read_run_output("run")
    assert output.summary["stop_reason"] == "target_return"
    assert "elite_return" in output.metrics[0]


@pytest.mark.slow
def test_installed_package_registers_its_algorithm(tmp_path, monkeypatch):
    site_packages = tmp_path / "site"
    shutil.copytree(ROOT / "examples", site_packages / "my_package")
    dist_info = site_packages / "my_package-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: my-package\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(
        "[hybrid_search.algorithms]\nelite_es = my_package.elite_es\n"
    )
    config_path = site_packages / "my_package/conf/algo/elite_es.yaml"
    config_path.write_text(config_path.read_text().replace("elite_es:elite_es", "elite_es"))
    monkeypatch.setenv("PYTHONPATH", str(site_packages))
    process = run_command("-m", "algo=elite_es", "stop.max_iterations=2", "hydra.sweep.dir=sweep")
    assert process.returncode == 0, process.stderr
    assert read_run_output("sweep/trial-0000/seed-0").summary["algo"] == "elite_es"

"""Which edits of the user's code and data change the digests of an experiment."""

import ast
import importlib
import linecache
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from hybrid_search._utils.digests.modules import find_input_file_names
from hybrid_search.storage.code_version import CodeVersion, share_accepted_changes
from hybrid_search.training.user_code import read_user_code

PROJECT_FILES = {
    "maze/__init__.py": "",
    "maze/env.py": '''"""A maze."""
import numpy as np
from . import rewards

def load_walls(path="walls.txt"):
    """Read the walls."""
    from lazy_helper import parse
    return parse(path)

ENTRY_POINT = "maze.physics:Physics"

if __name__ == "__main__":
    import unrelated
    print(load_walls())
''',
    "maze/rewards.py": "BONUS = 1.0\n",
    "maze/physics.py": "GRAVITY = 9.8\n",
    "maze/unused.py": "LIMIT = 1\n",
    "lazy_helper.py": "parse = int\n",
    "unrelated.py": "LIMIT = 1\n",
    "shaping.py": "SCALE = 1\n",
    "my_algorithm.py": "from my_loss import loss\n",
    "my_loss.py": "loss = lambda ratio: -ratio\n",
    "my_network.py": "WIDTH = 1\n",
    "walls.txt": "1",
    "prices.csv": "1",
    "dataset/first.csv": "1",
    "steps.txt": "1",
}
SETTINGS = {
    "env": {
        "id": "maze.env:Maze-v0",
        "kwargs": {"prices": "prices.csv", "data_dir": "dataset", "log_path": "steps.txt"},
        "train_wrappers": [{"name": "shaping.Shaping", "kwargs": {}}],
    },
    "algo": {"name": "my_algorithm:mine"},
    "network": {"target": "my_network:Network"},
}
SCRIPT = '''
import argparse, dataclasses, functools
import gymnasium as gym

args = argparse.Namespace(gravity=9.8, seed=0)
SIZES = {"width": 3, "unused": 4}
reset_log = []

@dataclasses.dataclass
class Rules:
    penalty: float = 0.5

@functools.cache
def compute_bonus(step):
    return step + 7

class Maze(gym.Env):
    """A maze."""
    length = 150

    def __init__(self, rules):
        self.rules = rules

    def reset(self, *, seed=None, options=None):
        reset_log.append(seed)

    @property
    def reward(self):
        return [compute_bonus(step) * args.gravity for step in range(SIZES["width"])]

def make_env():
    return Maze(Rules())

other, factory = lambda: gym.Env(), lambda: make_env()
step_count = 1000
'''


@pytest.fixture
def project(monkeypatch, tmp_path):
    for name, content in PROJECT_FILES.items():
        path = tmp_path / "project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    monkeypatch.chdir("project")
    monkeypatch.syspath_prepend(Path.cwd())


def replace_text(file_name, old_text, new_text):
    text = Path(file_name).read_text()
    assert old_text in text
    Path(file_name).write_text(text.replace(old_text, new_text))


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "is_change"),
    [
        ("maze/env.py", "parse(path)", "parse(path) + 1", True),
        ("maze/rewards.py", "1.0", "1", True),
        ("maze/physics.py", "9.8", "1.6", True),
        ("maze/__init__.py", "", "LIMIT = 2", True),
        ("lazy_helper.py", "int", "float", True),
        ("shaping.py", "1", "2", True),
        ("my_loss.py", "-ratio", "+ratio", True),
        ("my_network.py", "1", "2", True),
        ("walls.txt", "1", "2", True),
        ("prices.csv", "1", "2", True),
        ("maze/env.py", "Read the walls.", "Parse the walls.", False),
        ("maze/env.py", "parse(path)", "parse(\n        (path),  # A comment.\n    )", False),
        ("maze/env.py", '"walls.txt"', "'walls.txt'", False),
        ("maze/env.py", "print(load_walls())", "print(1)", False),
        ("maze/unused.py", "1", "2", False),
        ("unrelated.py", "1", "2", False),
        ("steps.txt", "1", "2", False),
    ],
)
def test_edit_of_a_file(file_name, old_text, new_text, is_change, project):
    version = read_user_code(SETTINGS).version
    replace_text(file_name, old_text, new_text)
    changes = version.find_changes(read_user_code(SETTINGS).version)
    assert changes == ([file_name] if is_change else [])
    assert "maze" not in sys.modules


def test_new_file_in_a_data_directory_is_a_change(project):
    version = read_user_code(SETTINGS).version
    Path("dataset/second.csv").write_text("2")
    assert version.find_changes(read_user_code(SETTINGS).version) == ["dataset"]


def test_only_sources_of_the_evaluation_env_define_the_task(project):
    version = read_user_code(SETTINGS).version
    other_sources = version.digests.keys() - version.env_sources
    assert other_sources == {"shaping.py", "my_algorithm.py", "my_loss.py", "my_network.py"}


def test_moved_project_has_the_same_version(project, monkeypatch, tmp_path):
    version = read_user_code(SETTINGS).version
    monkeypatch.chdir(shutil.move(Path.cwd(), tmp_path / "moved"))
    monkeypatch.syspath_prepend(Path.cwd())
    assert read_user_code(SETTINGS).version == version


def test_library_env_and_builtin_algorithm_have_no_sources():
    assert not read_user_code(
        {"env": {"id": "CartPole-v1"}, "algo": {"name": "ppo"}}
    ).version.digests


def test_edit_after_import_is_stale_until_the_module_is_reloaded(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = importlib.import_module("my_network")
    try:
        assert read_user_code(SETTINGS).find_stale_modules() == []
        replace_text("my_network.py", "1", "2")
        assert read_user_code(SETTINGS).find_stale_modules() == ["my_network.py"]
        importlib.reload(module)
        assert read_user_code(SETTINGS).find_stale_modules() == []
    finally:
        del sys.modules["my_network"]


def run_script(source, origin="file"):
    """Execute `source` as the main module, and return its variables."""
    file_name = f"{origin}-{abs(hash(source))}.py"
    if origin == "file":
        Path(file_name).write_text(source)
    elif origin == "cell":  # This is how IPython registers a cell.
        linecache.cache[file_name] = (len(source), None, source.splitlines(True), file_name)
    variables = {"__name__": "__main__"}
    exec(compile(source, file_name, "exec"), variables)
    return variables


def get_factory_version(variables):
    return read_user_code({"env": {"id": "factory/env"}}, variables["factory"]).version


@pytest.mark.parametrize("origin", ["file", "cell"])
@pytest.mark.parametrize(
    ("old_text", "new_text", "is_change"),
    [
        ("step + 7", "step - 7", True),
        ("gravity=9.8", "gravity=1.6", True),
        ('"width": 3', '"width": 5', True),
        ("length = 150", "length = 151", True),
        ("= 0.5", "= 0.6", True),
        ("lambda: make_env()", "lambda: Maze(None)", True),
        ("lambda: gym.Env()", "lambda: gym.Wrapper(None)", False),
        ("seed=0", "seed=1", False),
        ('"unused": 4', '"unused": 5', False),
        ("step_count = 1000", "step_count = 2000", False),
        ("A maze.", "A large maze.", False),
        ("def make_env():", '# A comment.\n\n\ndef make_env():\n    """Build it."""', False),
        ("reset_log = []", "reset_log = [1]", False),
    ],
)
def test_edit_of_a_script(old_text, new_text, is_change, origin):
    assert old_text in SCRIPT
    version = get_factory_version(run_script(SCRIPT, origin))
    edited_version = get_factory_version(run_script(SCRIPT.replace(old_text, new_text), origin))
    assert bool(version.find_changes(edited_version)) == is_change


def test_edit_of_code_without_source_is_detected():
    version = get_factory_version(run_script(SCRIPT.replace("+ 7", "+ 8"), "stdin"))
    assert version.find_changes(
        get_factory_version(run_script(SCRIPT.replace("+ 7", "* 8"), "stdin"))
    )


def test_env_that_a_script_registers_is_followed_by_its_id(monkeypatch):
    versions = []
    for source in (SCRIPT, SCRIPT.replace("step + 7", "step - 7")):
        spec = gym.envs.registration.EnvSpec("Maze-v0", run_script(source)["Maze"])
        monkeypatch.setitem(gym.registry, "Maze-v0", spec)
        versions.append(read_user_code({"env": {"id": "Maze-v0"}}).version)
    assert "<the code of Maze-v0>" in versions[0].find_changes(versions[1])


def test_digests_are_stable_across_releases_and_pythons(project):
    """Stored runs hold such digests, so they must never change."""
    assert read_user_code(SETTINGS).version.digests["maze/env.py"] == {"11e46dc96793"}
    assert get_factory_version(run_script(SCRIPT)).to_json()["digests"] == {
        "<the code of factory/env>": ["f4660504d8e6"],
        "<the inputs of factory/env>": ["402b6ea98216"],
    }


def test_accepted_changes_are_transitive():
    digest_sets = ["a", "c", "ab", "bc", "d"]
    versions = [CodeVersion({"env.py": frozenset(digests)}) for digests in digest_sets]
    first, second, *_, unrelated = share_accepted_changes(versions)
    assert not first.find_changes(second)
    assert first.find_changes(unrelated) == ["env.py"]


@pytest.mark.parametrize(
    ("source", "input_names"),
    [
        ("def load(data_path='a.csv', trace='b.csv'): log.write(data_path)", {"a.csv"}),
        ("save(np.loadtxt('a.csv'), 'b.csv')", {"a.csv"}),
        ("PRICES, TABLE = 'a.csv', 'results.csv'", {"a.csv"}),
    ],
)
def test_inputs_are_told_from_outputs(source, input_names):
    assert find_input_file_names(ast.parse(source)) == input_names


def test_module_with_an_update_function_is_hashed(project):
    Path("engine.py").write_text("def update(): return 1")
    variables = run_script("import engine\ndef factory(): engine.update()", "file")
    assert "engine.py" in get_factory_version(variables).digests


@pytest.mark.parametrize(
    ("settings", "is_change"),
    [
        ("seed=1, bonus=1, prices=[1.0]", False),
        ("seed=0, bonus=2, prices=[1.0]", True),
        ("seed=0, bonus=1, prices=[2.0]", True),
    ],
)
def test_whole_settings_object_counts_without_its_seed(settings, is_change):
    script = """import argparse, pandas
def parse(prices, **fields):
    return argparse.Namespace(table=pandas.DataFrame(dict(price=prices, city="Oslo")), **fields)
args = parse({})
def factory(): return print(args)
"""
    version = get_factory_version(
        run_script(script.format("seed=0, bonus=1, prices=[1.0]"), "file")
    )
    edited_version = get_factory_version(run_script(script.format(settings), "file"))
    assert bool(version.find_changes(edited_version)) == is_change

"""The code that is sent to a cluster's workers."""

import importlib
import io
import zipfile
from pathlib import Path

from hybrid_search.rollouts.executors.dask.packaging import create_code_bundle


def test_bundle_contains_only_user_modules_with_their_imports_and_data(monkeypatch):
    expected_files = {
        "bundled_env.py": "import numpy\ndef create_env():\n    from bundled_package.deep import G",
        "bundled_package/__init__.py": "",
        "bundled_package/deep.py": "from bundled_constants import G",
        "bundled_package/prices.csv": "1",
        "bundled_constants.py": "G = 1",
    }
    excluded_files = {"unrelated.py": "", "bundled_package/.env": "SECRET=1"}
    Path("bundled_package").mkdir()
    for file_name, content in (expected_files | excluded_files).items():
        Path(file_name).write_text(content)
    monkeypatch.syspath_prepend(Path.cwd())

    env_factory = importlib.import_module("bundled_env").create_env
    bundle = create_code_bundle(env_factory, module_names=())
    assert set(zipfile.ZipFile(io.BytesIO(bundle.archive)).namelist()) == set(expected_files)

import tomllib

from helpers import ROOT


def test_pyproject_lists_every_package():
    # An editable install imports a package that is missing from this list, but a wheel lacks it.
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    source_packages = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for path in (ROOT / "hybrid_search").rglob("*.py")
    }
    config_packages = {"hybrid_search_conf", "hybrid_search_sweeps"}
    assert set(pyproject["tool"]["setuptools"]["packages"]) == source_packages | config_packages

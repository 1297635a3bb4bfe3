"""Comparison of the software versions on a worker with those of the training process."""

from collections.abc import Callable

type Versions = dict[str, str | None]
"""The version of each package, or None if it is not installed."""


def create_version_reader() -> Callable[[list[str]], Versions]:
    """Return a function that reads the versions of the given packages and of this one.

    The function is nested and refers to nothing in this module, so it is pickled by value and also
    runs on a worker that lacks this package. This package's version is a hash of its source.
    """

    def read_versions(packages: list[str]) -> dict[str, str | None]:
        import hashlib
        from importlib import metadata, util
        from pathlib import Path

        versions: dict[str, str | None] = {}
        for package in packages:
            try:
                # A local version label, such as torch's "+cpu", is ignored.
                versions[package] = metadata.version(package).partition("+")[0]
            except metadata.PackageNotFoundError:
                versions[package] = None
        versions["hybrid-search"] = None
        spec = util.find_spec("hybrid_search")
        if spec and spec.origin:
            source_paths = sorted(Path(spec.origin).parent.rglob("*.py"))
            source_bytes = b"".join(path.read_bytes() for path in source_paths)
            versions["hybrid-search"] = f"source {hashlib.sha256(source_bytes).hexdigest()[:12]}"
        return versions

    return read_versions


def describe_version_mismatch(client_versions: Versions, worker_versions: Versions) -> str | None:
    """Describe the packages whose version on a worker differs, or return None if there are none."""
    differences = [
        f"{package} is {worker_versions.get(package) or 'missing'} there "
        f"and {client_version or 'missing'} here"
        for package, client_version in client_versions.items()
        if worker_versions.get(package) != client_version
    ]
    return "; ".join(differences) or None

"""The CPU and memory limits that Linux control groups impose on this process.

A limit on any ancestor of the process's cgroup applies too: Slurm limits the job, and runs the
process two or three levels below it. A machine may also mix cgroup v1 and v2.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")
_V2_CONTROLLER = ""
"""What `/proc/self/cgroup` lists as the controller of the v2 hierarchy."""


def read_cpu_quota() -> float | None:
    """Return the lowest CPU quota in CPUs, or None if there is none."""
    quotas = []
    for directory in _iter_cgroup_directories("cpu"):
        v2_limit = _read_integers(directory / "cpu.max")
        v1_limit = _read_integers(directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us")
        match v2_limit or v1_limit:
            case [quota, period] if quota > 0 and period > 0:
                quotas.append(quota / period)
    return min(quotas, default=None)


def read_memory_limit() -> int | None:
    """Return the lowest memory limit in bytes. Without a limit, it is None or a huge number."""
    limits = []
    for directory in _iter_cgroup_directories("memory"):
        limits += _read_integers(directory / "memory.max")
        limits += _read_integers(directory / "memory.limit_in_bytes")
    return min(limits, default=None)


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _read_integers(*paths: Path) -> list[int]:
    """Return the integers in the files that exist, or an empty list if one says `max`."""
    fields = [field for path in paths for line in _read_lines(path) for field in line.split()]
    try:
        return [int(field) for field in fields]
    except ValueError:
        return []


def _parse_mount_path(field: str) -> str:
    return _OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup and its visible ancestors, in each hierarchy for `controller`."""
    paths_by_controller: dict[str, PurePosixPath] = {}
    for line in _read_lines(_PROCESS_DIRECTORY / "cgroup"):
        _, controllers, path = line.split(":", 2)
        paths_by_controller |= dict.fromkeys(controllers.split(","), PurePosixPath(path))

    for line in _read_lines(_PROCESS_DIRECTORY / "mountinfo"):
        mount_text, _, file_system_text = line.partition(" - ")
        file_system, *_, options = file_system_text.split(" ")
        if file_system == "cgroup2":
            cgroup_path = paths_by_controller.get(_V2_CONTROLLER)
        elif file_system == "cgroup" and controller in options.split(","):
            cgroup_path = paths_by_controller.get(controller)
        else:
            continue
        # A container mounts only its own subtree, whose path in the hierarchy is `mount_root`.
        mount_root, mount_point = map(_parse_mount_path, mount_text.split(" ")[3:5])
        relative_path = PurePosixPath()
        if cgroup_path is not None and cgroup_path.is_relative_to(mount_root):
            relative_path = cgroup_path.relative_to(mount_root)
        for path_in_mount in (relative_path, *relative_path.parents):
            yield Path(mount_point, path_in_mount)

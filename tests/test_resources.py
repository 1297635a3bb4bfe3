"""CPU and memory limits, read from imitations of /proc and /sys/fs/cgroup."""

import os
from pathlib import Path

import psutil
import pytest

from hybrid_search._utils import cgroups
from hybrid_search._utils.resources import get_cpu_count, get_memory_limit

MIB = 2**20
V2_MOUNT = "30 24 0:26 / {root} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = """\
31 24 0:27 {subtree} {root}/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct
32 24 0:28 {subtree} {root}/memory rw shared:6 - cgroup cgroup rw,memory
33 24 0:29 / {root}/unified rw - cgroup2 cgroup2 rw
"""


@pytest.fixture
def create_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)

    def write_files(membership, mounts, limit_files, subtree="/"):
        Path("cgroup").write_text(membership)
        Path("mountinfo").write_text(mounts.format(root=rf"{tmp_path}/my\040fs", subtree=subtree))
        for name, content in limit_files.items():
            path = Path("my fs", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return write_files


def test_lowest_limit_of_nested_v2_cgroups_applies(create_machine):
    limit_files = {
        "slurm/cpu.max": "1600000 100000",
        "slurm/job_7/cpu.max": "450000 100000",
        "slurm/job_7/memory.max": 300 * MIB,
        "slurm/job_7/step_0/cpu.max": "max 100000",
        "slurm/job_7/step_0/memory.max": "max",
        "slurm/job_8/cpu.max": "100000 100000",
    }
    create_machine("0::/slurm/job_7/step_0\n", V2_MOUNT, limit_files)
    assert (get_cpu_count(), get_memory_limit()) == (4, 300 * MIB)


@pytest.mark.parametrize(
    ("subtree", "job_directory"), [("/", "slurm/job_7"), ("/slurm/job_7", ".")]
)
def test_v1_limits_apply_on_a_host_and_in_a_container(create_machine, subtree, job_directory):
    limit_files = {
        f"cpu,cpuacct/{job_directory}/cpu.cfs_quota_us": 300000,
        f"cpu,cpuacct/{job_directory}/cpu.cfs_period_us": 100000,
        f"cpu,cpuacct/{job_directory}/step_0/cpu.cfs_quota_us": -1,
        f"cpu,cpuacct/{job_directory}/step_0/cpu.cfs_period_us": 100000,
        f"memory/{job_directory}/memory.limit_in_bytes": 2**63 - 4096,
        f"memory/{job_directory}/step_0/memory.limit_in_bytes": 200 * MIB,
    }
    membership = "4:cpu,cpuacct:/slurm/job_7/step_0\n3:memory:/slurm/job_7/step_0\n0::/\n"
    create_machine(membership, V1_MOUNTS, limit_files, subtree)
    assert (get_cpu_count(), get_memory_limit()) == (3, 200 * MIB)


def test_quota_below_one_cpu_gives_one(create_machine):
    create_machine("0::/\n", V2_MOUNT, {"cpu.max": "50000 100000"})
    assert get_cpu_count() == 1


def test_machine_without_cgroups_has_all_of_its_resources(create_machine):
    assert (get_cpu_count(), get_memory_limit()) == (64, psutil.virtual_memory().total)

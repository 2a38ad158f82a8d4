"""The memory and the cores that a container or a batch job really has, on made-up control groups."""

import os
from pathlib import Path

import pytest

from embedgpu.system import cgroups
from embedgpu.system.memory import host_memory_limit
from embedgpu.system.threads import available_cores

MB = 1_000_000


@pytest.fixture
def machine(folder, monkeypatch):
    def forget():
        cgroups._groups.cache_clear()
        cgroups.cpu_quota.cache_clear()

    def describe(memberships, mounts, files):
        lines = (f"36 27 0:32 {root} {folder / place} rw shared:4 - {kind}\n" for root, place, kind in mounts)
        for name, content in {"cgroup": memberships, "mountinfo": "".join(lines), **files}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{content}\n")
        forget()

    monkeypatch.setattr(cgroups, "_OWN_PROC", folder)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    yield describe
    forget()


def test_a_slurm_job_under_version_2(machine):
    files = {
        "v2/slurm/job_7/memory.max": 40 * MB,
        "v2/slurm/job_7/memory.current": 30 * MB,
        "v2/slurm/job_7/memory.stat": f"anon 1\nfile {25 * MB}\ninactive_file {15 * MB}\nactive_file {5 * MB}",
        "v2/slurm/job_7/cpu.max": "200000 100000",
        "v2/slurm/job_7/task_0/memory.max": "max",
        "v2/slurm/job_7/task_0/cpu.max": "max 100000",
        "v2/slurm/job_8/memory.max": MB,
        "v2/slurm/cpu.max": "3200000 100000",
    }
    machine("0::/slurm/job_7/task_0", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    assert (host_memory_limit(), available_cores()) == (30 * MB, 2)


@pytest.mark.parametrize("root", ["/", "/docker/a"], ids=["seen from the host", "seen from inside"])
def test_a_container_under_version_1(machine, root):
    inner = "docker/a" if root == "/" else "."
    files = {
        f"memory/{inner}/memory.limit_in_bytes": 40 * MB,
        f"memory/{inner}/memory.usage_in_bytes": 30 * MB,
        f"memory/{inner}/memory.stat": f"inactive_file {MB}\ntotal_inactive_file {2 * MB}\ntotal_active_file {MB}",
        f"cpu/{inner}/cpu.cfs_quota_us": 150000,
        f"cpu/{inner}/cpu.cfs_period_us": 50000,
    }
    mounts = [(root, "memory", "cgroup cgroup rw,memory"), (root, "cpu", "cgroup cgroup rw,cpu,cpuacct")]
    machine("5:cpuset:/\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/", mounts, files)
    assert (host_memory_limit(), available_cores()) == (13 * MB, 3)


def test_groups_without_limits_leave_the_whole_host(machine):
    files = {"v1/memory.limit_in_bytes": 2**63 - 4096, "v1/cpu.cfs_quota_us": -1, "v1/cpu.cfs_period_us": 100000}
    machine("1:cpu,memory:/", [("/", "v1", "cgroup cgroup rw,cpu,memory")], files)
    assert (cgroups.memory_left(), available_cores()) == (None, 64)

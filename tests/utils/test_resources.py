"""CPU and memory limits are read from the cgroup file system."""

import os

import psutil
import pytest

from trailvec.ingest.resources import get_worker_count, get_working_memory
from trailvec.settings import Settings
from trailvec.utils import resources

MB = 2**20


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    """A function that writes the files of a fake cgroup file system, on a machine with 64 CPUs."""
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/", "memory.max": 500 * MB, "cpu.max": "250000 100000"},
        {
            "membership": "0::/pod/app",
            "pod/memory.max": 500 * MB,
            "pod/cpu.max": "300000 100000",
            "pod/app/memory.max": "max",
            "pod/app/cpu.max": "800000 100000",
        },
        {
            "membership": "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n2:pids:/",
            "memory/memory.limit_in_bytes": 500 * MB,
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["version 2", "parent limit", "version 1"],
)
def test_container_limits_are_applied(write_cgroup_files, files):
    write_cgroup_files(files)
    assert resources.get_cpu_count() == 3
    assert resources.get_memory_limit(Settings()) == 400 * MB
    assert resources.get_memory_limit(Settings(memory_limit=100 * MB)) == 100 * MB
    assert resources.get_memory_limit(Settings(memory_limit=900 * MB)) == 500 * MB


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"membership": "0::/", "memory.max": "max", "cpu.max": "max 100000"},
        {
            "membership": "4:memory:/\n3:cpu:/",
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["not Linux", "version 2", "version 1"],
)
def test_machine_resources_apply_without_a_limit(write_cgroup_files, files):
    write_cgroup_files(files)
    assert resources.get_cpu_count() == 64
    assert resources.get_memory_limit(Settings()) == int(0.8 * psutil.virtual_memory().total)


def test_container_memory_limit_bounds_ingestion(write_cgroup_files):
    write_cgroup_files({"membership": "0::/", "memory.max": 800 * MB})
    assert get_working_memory(Settings()) < 400 * MB
    assert get_worker_count(Settings(threads=16)) == 2

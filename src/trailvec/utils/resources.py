"""The memory and CPU cores that this process may use, including the limits of its cgroups."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Protocol

lazy import psutil

DEFAULT_MEMORY_FRACTION = 0.8
_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


class _HasMemoryLimit(Protocol):
    @property
    def memory_limit(self) -> int | None: ...


def get_memory_limit(settings: _HasMemoryLimit) -> int:
    """Return the bytes that a run may use, which never exceed a container's limit.

    Args:
        settings: If its memory_limit is None, the limit is DEFAULT_MEMORY_FRACTION of the available total.
    """
    cgroup_limits = _read_cgroup_limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    container_limit = min((values[0] for values in cgroup_limits), default=math.inf)
    if settings.memory_limit:
        return int(min(settings.memory_limit, container_limit))
    return int(DEFAULT_MEMORY_FRACTION * min(psutil.virtual_memory().total, container_limit))


def get_cpu_count() -> int:
    """Return the number of cores that this process may run on, or fewer under a container's CPU quota."""
    quotas = _read_cgroup_limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    quota_core_counts = [math.ceil(quota / period) for quota, period in quotas]
    return min([os.process_cpu_count() or 1, *quota_core_counts])


def _read_cgroup_limits(controller: str, v2_files: list[str], v1_files: list[str]) -> Iterator[list[int]]:
    """Yield the integers in the limit files of this process's cgroup and of each ancestor that sets a limit.

    Args:
        controller: The cgroup controller, such as "memory".
        v2_files: The names of the limit files under cgroup version 2.
        v1_files: The same under version 1.
    """
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:  # The system is not Linux.
        return
    for line in lines:
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers:
            root, file_names = _CGROUPS, v2_files
        elif controller in controllers.split(","):
            root, file_names = _CGROUPS / controller, v1_files
        else:
            continue
        # A container may see its own cgroup mounted as the root, while the name is still the host's.
        cgroup = PurePosixPath(cgroup_name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # The file is missing, or holds "max".
                text = " ".join((root / directory / name).read_text() for name in file_names)
                values = [int(word) for word in text.split()]
                if values and values[0] > 0:
                    yield values

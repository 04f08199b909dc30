"""Memory-mapped arrays, and the release of unused memory to the operating system."""

import ctypes
import mmap
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import pyarrow as pa

from trailvec.data.ragged import IntArray

GATHER_CHUNK_SIZE = 2**20
"""Indices. Each may touch its own page, so this bounds the resident part of a mapped array."""
MIN_RELEASED_BYTES = 2**16
"""A smaller mapping stays resident. A model has dozens, and releasing each takes a system call."""
_mappings: WeakSet[mmap.mmap] = WeakSet()


def map_array(path: Path) -> Any:
    """Return the .npy file at path as a read-only memory-mapped array, tracked by release_mapped_pages."""
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(array.base, mmap.mmap) and array.nbytes >= MIN_RELEASED_BYTES:
        _mappings.add(array.base)
    return array


def get_backing_file(array: Any) -> Path | None:
    """Return the file that array is mapped from, or None unless array views that file's entire content."""
    base_array = array
    while isinstance(base_array.base, np.ndarray):
        base_array = base_array.base
    if not isinstance(base_array, np.memmap) or not base_array.filename:
        return None
    is_complete_view = base_array.__array_interface__ == array.__array_interface__
    return Path(base_array.filename) if is_complete_view else None


def release_mapped_pages() -> None:
    """Remove the pages of all mapped arrays from resident memory. They are reloaded when next read."""
    for mapping in list(_mappings):
        mapping.madvise(mmap.MADV_DONTNEED)


def release_memory() -> None:
    """Return mapped pages and freed heap memory to the operating system.

    Arrow and glibc each retain what was freed, while the next stage may allocate through the other.
    """
    release_mapped_pages()
    pa.default_memory_pool().release_unused()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def gather_in_chunks(values: IntArray, indices: IntArray) -> IntArray:
    """Return values[indices], releasing mapped pages after every GATHER_CHUNK_SIZE indices."""
    if len(indices) <= GATHER_CHUNK_SIZE:
        return values[indices]
    result = np.empty(len(indices), values.dtype)
    for start in range(0, len(indices), GATHER_CHUNK_SIZE):
        chunk = slice(start, start + GATHER_CHUNK_SIZE)
        result[chunk] = values[indices[chunk]]
        release_mapped_pages()
    return result

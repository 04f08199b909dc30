"""Temporary Arrow IPC files, which pass tables between the steps of ingestion."""

from pathlib import Path

import pyarrow as pa


def get_work_directory(output_directory: Path) -> Path:
    """Return the directory of temporary files. They hold user ids, so remove it after the merge."""
    return output_directory / "work"


def write_arrow_file(path: Path, table: pa.Table) -> None:
    """Write the table uncompressed, so that it can be memory-mapped."""
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write(table)


def map_arrow_file(path: Path) -> pa.Table:
    """Return the memory-mapped table. Pages that were read stay resident while any part is referenced."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()

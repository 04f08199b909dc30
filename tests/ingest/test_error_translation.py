"""Ingestion on a machine without time zone files or free disk space."""

import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from sample_logs import SHOP_TABLE

INSPECT_SCRIPT = """
import resource
from trailvec.cli import main
command = ["inspect", "log.parquet", "--timezone", "Europe/Paris"]
assert main(command) == 0
for max_file_bytes in (100, 1500, 4000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, resource.RLIM_INFINITY))
    assert main(command) == 2
"""


def test_system_zone_files_are_not_required_and_a_full_disk_gives_one_message(tmp_path):
    zoned_times = SHOP_TABLE["timestamp"].cast(pa.timestamp("us", "Asia/Tokyo"))
    pq.write_table(SHOP_TABLE.set_column(2, "timestamp", zoned_times), tmp_path / "log.parquet")
    environment = os.environ | {"PYTHONTZPATH": "", "TZDIR": str(tmp_path / "missing")}
    result = subprocess.run(
        [sys.executable, "-c", INSPECT_SCRIPT], capture_output=True, text=True, cwd=tmp_path, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert "CET" in result.stdout
    assert ["Free disk space" in line for line in result.stderr.splitlines()] == [True] * 3, result.stderr

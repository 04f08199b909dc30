"""The time and memory of `export --table users`, for a simulated log of many users."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import trailvec

ITEMS, ORDERS, LINES = 2000, 3, 2


def simulate_orders(users):
    """Return item indices of shape [users, ORDERS, LINES]. A user buys from a few neighbouring items."""
    rng = np.random.default_rng(0)
    return (rng.integers(ITEMS, size=(users, 1, 1)) + rng.geometric(0.3, (users, ORDERS, LINES))) % ITEMS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--no-trees", action="store_true", help="Rank by buying again, which is far quicker.")
    options = parser.parse_args()
    items, row_numbers = simulate_orders(options.users), np.arange(options.users * ORDERS * LINES)
    with tempfile.TemporaryDirectory() as name:
        model, log, lists = (Path(name, file_name) for file_name in ("model", "log.parquet", "lists.parquet"))
        trailvec.fit(items[:5000].tolist(), task="personal", dim=32, evaluate=not options.no_trees).save(
            model
        )
        columns = {
            "user_id": row_numbers // (ORDERS * LINES),
            "order_id": row_numbers // LINES,
            "item_id": items.ravel(),
        }
        pq.write_table(pa.table(columns), log)
        flags = ["--table", "users", "--model", model, "--log", log]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "trailvec", "export", lists, *flags], check=True)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{pq.read_metadata(lists).num_rows:,} rows for {options.users:,} users in "
            f"{time.perf_counter() - start:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} CPU seconds), "
            f"with a peak of {peak / 1e6:.0f} MB."
        )


if __name__ == "__main__":
    main()

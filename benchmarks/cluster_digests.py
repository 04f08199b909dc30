"""Check that a Dask cluster on loopback gives the bytes of a local run. Exits 1 if they differ.

python benchmarks/cluster_digests.py [--events 10000000]

`train` sessionizes its shards on the workers, and `backfill` runs a whole training on one of them.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from distributed import LocalCluster
from timing import print_header, print_row, run_trailvec

import trailvec
from trailvec.simulation import write_log

CUTOFF = "2025-03-29"
TRAINING_FLAGS = ["--epochs=1", "--dim=32", "--no-evaluate"]
WORKER_COUNT = 2


def compute_digests(directory: Path, name: str, *arguments: str) -> tuple[str, str]:
    """Run a command in a new store, print its row, and return the digests of its snapshot and vectors."""
    store = directory / f"store-{name}"
    seconds, _ = run_trailvec(directory, *arguments, "log", *TRAINING_FLAGS, f"--store={store}")
    model = trailvec.load(store=store)
    digests = model.metadata.snapshot, model.digest()
    print_row(name, f"{seconds:.0f} s", *(digest[:16] for digest in digests))
    return digests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000_000)
    event_count = parser.parse_args().events
    print_header("Run", "Time", "Snapshot", "Vectors")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_log(directory / "log", event_count, items=event_count // 50)
        digests = {compute_digests(directory, "local", "train", f"--cutoff={CUTOFF}")}
        with LocalCluster(
            n_workers=WORKER_COUNT,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            memory_limit=0,
        ) as cluster:
            cluster_flag = f"--dask-scheduler={cluster.scheduler_address}"
            digests.add(compute_digests(directory, "train", "train", f"--cutoff={CUTOFF}", cluster_flag))
            period_flags = [f"--from={CUTOFF}", f"--to={CUTOFF}"]
            digests.add(compute_digests(directory, "backfill", "backfill", *period_flags, cluster_flag))
    if len(digests) > 1:
        sys.exit("The digests differ.")
    print("\nThe digests are equal.")


if __name__ == "__main__":
    main()

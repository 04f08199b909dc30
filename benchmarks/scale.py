"""The whole train command on simulated logs of 1M, 10M and 100M events. Other flags go to train."""

import argparse
import shutil
import tempfile
from pathlib import Path

from timing import print_header, print_row, run_trailvec

from trailvec.simulation import write_log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10, 100])
    options, train_flags = parser.parse_known_args()
    train = ["train", "log", "--dim=64", "--memory-limit=6GB"]
    print_header("Events", "Catalogue", "`train`", "Growth", "Peak memory")
    previous_seconds = None
    for events in (1_000_000 * millions for millions in options.millions):
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            write_log(directory / "log", events, items=events // 50)
            _, first_peak = run_trailvec(directory, *train, "--epochs=1", "--no-evaluate")
            # Like a nightly run, the next one reuses nothing and has a champion to be compared with.
            shutil.rmtree(directory / ".trailvec" / "cache")
            seconds, peak = run_trailvec(directory, *train, *train_flags)
        growth = f"{seconds / previous_seconds:.1f}x" if previous_seconds else ""
        print_row(
            f"{events:,}", f"{events // 50:,}", f"{seconds:,.0f} s", growth, f"{max(first_peak, peak):.1f} GB"
        )
        previous_seconds = seconds


if __name__ == "__main__":
    main()

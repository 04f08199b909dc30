"""Reading a log with all of trailvec's checks, beside a plain DuckDB read of the same file.

python benchmarks/reading.py [--events 10000000] [--items 500000] [--repeats 3]
"""

import argparse
import tempfile
from pathlib import Path

from timing import measure_seconds, print_header, print_row

from trailvec import sql
from trailvec.ingest import ingest_log, stage_log
from trailvec.settings import Settings
from trailvec.simulation import write_log

SETTINGS = Settings()


def read_with_duckdb(file, directory):
    with sql.connect_duckdb(threads=SETTINGS.thread_count) as connection:
        connection.sql("from query_table($file)", params={"file": str(file)}).create("log")


STEPS = {
    "DuckDB: `create table as from FILE`": read_with_duckdb,
    "Read, checked and sorted into buckets on disk": lambda file, directory: stage_log(
        file, SETTINGS, directory
    ),
    "All of `inspect`": lambda file, directory: ingest_log(file, SETTINGS, directory),
}


def time_step(step, file):
    with tempfile.TemporaryDirectory() as directory:
        return measure_seconds(step, file, Path(directory))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--items", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        days = write_log(Path(directory) / "days", arguments.events, arguments.items, days=30)
        files = [Path(directory) / "log.csv", Path(directory) / "log.parquet"]
        with sql.connect_duckdb(threads=SETTINGS.thread_count) as connection:
            log = connection.read_parquet(list(map(str, days)))
            log.to_csv(str(files[0]))
            log.to_parquet(str(files[1]))
        print_header("", "CSV", "Parquet")
        duckdb_times = None
        for name, step in STEPS.items():
            best_times = [min(time_step(step, file) for _ in range(arguments.repeats)) for file in files]
            duckdb_times = duckdb_times or best_times
            cells = (
                f"{seconds_taken:.1f} s ({seconds_taken / duckdb_seconds:.1f}x)"
                for seconds_taken, duckdb_seconds in zip(best_times, duckdb_times, strict=True)
            )
            print_row(name, *cells)


if __name__ == "__main__":
    main()

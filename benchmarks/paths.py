"""Every command, Python call, flow and HTTP route, timed on a small, a large and a skewed log.

python benchmarks/paths.py [small large skewed]

Each task is trained once, each through another interface, for two epochs. A command's time covers its whole
process. The time of a query in Python or over HTTP is the median of QUERY_COUNT calls.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import requests
from timing import measure_seconds, print_header, print_row, run_python, time_call

import trailvec
from trailvec.registry.loading import load_snapshot, resolve_model_directory
from trailvec.settings import parse_settings
from trailvec.simulation import write_log

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from model_server import start_mlflow_server, start_trailvec_server

EPOCH_COUNT = 2
DAY_COUNT = 28
TRAINING_CUTOFF, UPDATE_CUTOFF = "2025-03-25", "2025-03-26"
REJECTED_STATUS = 3
"""The gate may reject the arbitrary catalogue of a refresh, which is timed all the same."""
QUERY_COUNT = 50
CANDIDATE_COUNT = 200
EVENTS_PER_WRITE = 100
SKEWED_ITEM_COUNT = 20_000
DATAFRAME_SCRIPT = f"""
import pandas, trailvec
trailvec.train(pandas.read_parquet("log"), task="personal", name="personal", epochs={EPOCH_COUNT})
"""
IMPRESSIONS_QUERY = f"""
    select user_id as user, if(hash(user_id) % 2 = 0, 'control', 'treatment') as variant, item_id as item,
        event_time as time
    from read_parquet($files) where event_time >= '{TRAINING_CUTOFF}'
"""

type Timings = Iterator[tuple[str, str, float]]
"""Each path's interface, name and seconds."""


@dataclass(frozen=True)
class Inputs:
    """The directory of a log and its store, and the arguments of the queries.

    Attributes:
        directory: Holds `log` and `.trailvec`.
        sessions: The item ids of every training session.
        item_ids: CANDIDATE_COUNT learned ids, evenly spaced by popularity.
        user_ids: QUERY_COUNT users.
    """

    directory: Path
    sessions: list[list[str]]
    item_ids: list[str]
    user_ids: list[str]

    @property
    def store(self) -> Path:
        return self.directory / ".trailvec"

    @property
    def query_sessions(self) -> list[list[str]]:
        """QUERY_COUNT evenly spaced sessions."""
        return self.sessions[:: len(self.sessions) // QUERY_COUNT][:QUERY_COUNT]

    def build_events(self, user_id: str) -> list[dict[str, str]]:
        """Return one write's live events."""
        return [{"user": user_id, "item": item, "event": "view"} for item in self.item_ids[:EVENTS_PER_WRITE]]


def write_skewed_log(directory: Path, event_count: int = 300_000) -> None:
    """Write a log in which half of the events are in sessions of 1,000, and one item has half of the rest."""
    rng = np.random.default_rng(2)
    # With fewer than 2% of the sessions, the long ones would be dropped as bots.
    lengths = np.repeat([1000, 30], [event_count // 2000, event_count // 60])
    rng.shuffle(lengths)
    session_ids = np.arange(len(lengths)).repeat(lengths)
    # Each session is a random walk over neighbouring items.
    first_items = rng.integers(SKEWED_ITEM_COUNT, size=len(lengths))
    item_ids = (first_items[session_ids] + rng.integers(-9, 10, event_count).cumsum()) % SKEWED_ITEM_COUNT
    item_ids[(lengths[session_ids] == 30) & (rng.random(event_count) < 0.5)] = 0
    start_seconds = int(datetime(2025, 3, 1, tzinfo=UTC).timestamp())
    seconds = start_seconds + np.arange(event_count) * DAY_COUNT * 86_400 // event_count
    columns = {
        "user_id": session_ids % (len(lengths) // 4),
        "session_id": session_ids,
        "item_id": item_ids,
        "event_time": pa.array(seconds, pa.timestamp("s", "UTC")),
        "event_type": np.where(rng.random(event_count) < 0.05, "purchase", "view"),
    }
    directory.mkdir()
    pq.write_table(pa.table(columns), directory / "log.parquet")


LOGS: dict[str, tuple[str, Callable[[Path], object]]] = {
    "small": ("30k events, 700 items", partial(write_log, events=30_000, items=700, days=DAY_COUNT, seed=2)),
    "large": ("1M events, 25k items", partial(write_log, events=10**6, items=25_000, days=DAY_COUNT, seed=2)),
    "skewed": ("300k skewed events, 20k items", write_skewed_log),
}


def time_command(directory: Path, interface: str, name: str, *arguments: object) -> tuple[str, str, float]:
    """Run a command, and return its timing under `name`."""
    seconds, _ = run_python(directory, "-m", "trailvec", *arguments, allowed_statuses=(0, REJECTED_STATUS))
    return interface, name, seconds


def measure_median[T](function: Callable[[T], object], arguments: Iterable[T]) -> float:
    """Return the median seconds of `function` over `arguments`."""
    return median(measure_seconds(function, argument) for argument in arguments)


def read_inputs(directory: Path) -> Inputs:
    """Return the arguments of the queries, from the champion's snapshot and the log."""
    corpus = load_snapshot("champion", parse_settings({"store": directory / ".trailvec"}))
    event_items = corpus.vocabulary["item"].combine_chunks().take(corpus.tokens)
    learned_ids = trailvec.load(store=directory / ".trailvec").items
    user_ids = pq.read_table(directory / "log", columns=["user_id"])[0].unique()[:QUERY_COUNT]
    return Inputs(
        directory,
        sessions=pa.LargeListArray.from_arrays(corpus.offsets, event_items).to_pylist(),
        item_ids=learned_ids[:: len(learned_ids) // CANDIDATE_COUNT][:CANDIDATE_COUNT],
        user_ids=list(map(str, user_ids.to_pylist())),
    )


def time_flows(inputs: Inputs) -> Timings:
    """Yield the timings of the flows that follow the first training."""
    directory, run = inputs.directory, partial(time_command, inputs.directory, "Flow")
    yield run("`reproduce`", "reproduce")
    yield run("`evaluate`", "evaluate", "log")
    yield run("`update`", "update", "log", f"--cutoff={UPDATE_CUTOFF}")
    learned_ids = trailvec.load(store=inputs.store).items
    item_ids = [*learned_ids, *(f"new-{index}" for index in range(len(learned_ids) // 10))]
    catalog = pa.table({"item": item_ids, "category": [f"c{index % 50}" for index in range(len(item_ids))]})
    pq.write_table(catalog, directory / "catalog.parquet")
    yield run("`refresh --catalog`", "refresh", "--catalog=catalog.parquet", "--no-promote")
    yield run("`tune --budget 5s`", "tune", "log", "--budget=5s", f"--epochs={EPOCH_COUNT}")
    seconds, _ = run_python(directory, "-c", DATAFRAME_SCRIPT)
    yield "Flow", "`trailvec.train` of a DataFrame, `personal`", seconds
    impressions = duckdb.sql(IMPRESSIONS_QUERY, params={"files": str(directory / "log/*.parquet")})
    impressions.to_parquet(str(directory / "impressions.parquet"))
    yield run("`experiment analyze`", "experiment", "analyze", "log", "--impressions=impressions.parquet")


def time_commands(inputs: Inputs) -> Timings:
    """Yield the timings of the commands that start no flow."""
    run = partial(time_command, inputs.directory, "Command")
    item_id, session = inputs.item_ids[0], inputs.query_sessions[0]
    user_flag, personal_flag = f"--user={inputs.user_ids[0]}", "--name=personal"
    (inputs.directory / "candidates.txt").write_text("\n".join(inputs.item_ids))
    yield run("`inspect`", "inspect", "log")
    yield run("`similar`", "similar", item_id)
    yield run("`similar --relation`", "similar", item_id, "--relation=substitute")
    yield run("`recommend`", "recommend", *session)
    yield run("`trending`", "trending")
    yield run("`rank`", "rank", *session, "--candidates=candidates.txt")
    yield run("`explain`", "explain", *inputs.item_ids[:2])
    yield run("`import-histories`", "import-histories", "log")
    yield run("`recommend --user`", "recommend", user_flag, personal_flag)
    yield run("`rank --user`", "rank", user_flag, "--candidates=candidates.txt")
    yield run("`audience`", "audience", item_id, personal_flag, "--log=log")
    yield run("`export` vectors", "export", "vectors.parquet")
    yield run("`export` neighbours", "export", "neighbours.parquet", "--table=neighbours")
    yield run("`export` users", "export", "users.parquet", "--table=users", personal_flag, "--log=log")
    yield run("`report`", "report", "report.html")


def time_python_calls(inputs: Inputs) -> Timings:
    """Yield the timings of the library's calls, without their imports."""
    frame = pd.read_parquet(inputs.directory / "log")
    trailvec.fit(frame[:5000], epochs=1, min_count=1, evaluate=False)
    fit = partial(measure_seconds, trailvec.fit, epochs=EPOCH_COUNT)
    yield "Python", "`fit` of a DataFrame, `together`", fit(frame, task="together")
    yield "Python", "`fit` of lists, `next`", fit(inputs.sessions, task="next")
    seconds = measure_seconds(trailvec.import_histories, frame, store=inputs.store)
    yield "Python", "`import_histories` of a DataFrame", seconds
    seconds, model = time_call(trailvec.load, store=inputs.store)
    yield "Python", "`load`", seconds
    state, sessions, item_ids = (
        trailvec.open_state(store=inputs.store),
        inputs.query_sessions,
        inputs.item_ids,
    )
    calls = {
        "`similar`": (model.similar, item_ids[:QUERY_COUNT]),
        "`recommend`": (lambda session: model.recommend([session]), sessions),
        "`get_trending`": (model.get_trending, [20] * QUERY_COUNT),
        "`rank_candidates`": (lambda session: model.rank_candidates(session, item_ids), sessions),
        "`similar_batch`, `to_pandas`": (lambda ids: model.similar_batch(ids).to_pandas(), [item_ids] * 3),
        "`add_events`": (lambda user: state.add_events(inputs.build_events(user)), inputs.user_ids),
        "`recommend` for a user": (
            lambda user: model.recommend([state.fetch_query(model, user)]),
            inputs.user_ids,
        ),
    }
    for name, (function, arguments) in calls.items():
        yield "Python", name, measure_median(function, arguments)


def time_requests(url: str, bodies: list[dict[str, object]]) -> float:
    """Return the median seconds of a POST to `url` over `bodies`, on one connection."""
    with requests.Session() as client:
        return measure_median(lambda body: client.post(url, json=body).raise_for_status(), bodies)


def time_http_routes(inputs: Inputs) -> Timings:
    """Yield the timings of single requests to both servers."""
    sessions, user_ids, item_ids = inputs.query_sessions, inputs.user_ids, inputs.item_ids
    user_bodies = [{"user": user} for user in user_ids]
    requests_by_name = {
        "`/similar`": ("similar", [{"item": item} for item in item_ids[:QUERY_COUNT]]),
        "`/recommend`": ("recommend", [{"items": session} for session in sessions]),
        "`/trending`": ("trending", [{}] * QUERY_COUNT),
        "`/rank`": ("rank", [{"items": session, "candidates": item_ids} for session in sessions]),
        "`/events`": ("events", [{"events": inputs.build_events(f"new-{user}")} for user in user_ids]),
        "`/recommend` for a user": ("recommend", user_bodies),
        "`/rank` for a user": ("rank", [body | {"candidates": item_ids} for body in user_bodies]),
    }
    with start_trailvec_server("--store", inputs.store, "--workers", 1) as server:
        for name, (route, bodies) in requests_by_name.items():
            yield "HTTP", name, time_requests(f"{server.url}/{route}", bodies)
    arguments = ["experiment", "start", "paths", "--control=trending", "--treatment=champion"]
    yield time_command(inputs.directory, "Command", "`experiment start`", *arguments)
    with start_trailvec_server("--store", inputs.store, "--workers", 1) as server:
        yield "HTTP", "`/recommend` in an experiment", time_requests(f"{server.url}/recommend", user_bodies)
    model_directory = resolve_model_directory("champion", parse_settings({"store": inputs.store}))
    with start_mlflow_server(model_directory) as server:
        bodies = [
            {"dataframe_records": [{"items": session}], "params": {"mode": "recommend"}}
            for session in sessions
        ]
        yield "HTTP", "`mlflow models serve`", time_requests(f"{server.url}/invocations", bodies)


def time_paths(directory: Path) -> Timings:
    """Yield the timing of every path, on the log in `directory`."""
    flags = ["--task=similar", f"--cutoff={TRAINING_CUTOFF}", f"--epochs={EPOCH_COUNT}"]
    yield time_command(directory, "Flow", "`train`, `similar`", "train", "log", *flags)
    inputs = read_inputs(directory)
    for time_interface in (time_flows, time_commands, time_python_calls, time_http_routes):
        yield from time_interface(inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", choices=LOGS, help="By default, all of them.")
    logs = [LOGS[name] for name in parser.parse_args().logs or LOGS]
    cells_by_path: dict[tuple[str, str], list[str]] = {}
    for title, write_log_files in logs:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            write_log_files(directory / "log")
            for interface, name, seconds in time_paths(directory):
                cell = f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
                cells_by_path.setdefault((interface, name), []).append(cell)
                print(f"{title}: {interface} {name} {cell}", file=sys.stderr)
    print_header("Interface", "Path", *(title for title, _ in logs))
    for interface, name in sorted(cells_by_path, key=lambda path: path[0]):
        print_row(interface, name, *cells_by_path[interface, name])


if __name__ == "__main__":
    main()

"""Small synthetic logs, and a harness that ingests them and exposes the resulting corpus."""

import csv
import io
import itertools
import random
from datetime import datetime, timedelta

from trailvec.data.corpus import Corpus
from trailvec.ingest import ingest_log
from trailvec.settings import parse_settings

START = datetime(2024, 3, 12, 9)
HEADER = ["user_id", "item_id", "timestamp", "event_type"]


def get_timestamp(minutes):
    """Return the time `minutes` after START."""
    return START + timedelta(minutes=minutes)


def generate_shop_rows(count=120, seed=0):
    """Return `count` rows with the columns of HEADER, at distinct times over several days."""
    rng = random.Random(seed)
    minutes = itertools.accumulate(rng.choice([1, 2, 3, 5, 8, 300]) for _ in range(count))
    item_ids = ["007", "7", "1.10", "#5", "12345678901234567890", "a b", 'say "hi", all', "чайник"]
    event_types = ["view", "purchase"]
    return [
        [f"u{rng.randrange(3)}", rng.choice(item_ids), get_timestamp(minute), rng.choice(event_types)]
        for minute in minutes
    ]


def to_csv(rows, header=HEADER, **dialect):
    """Return the rows as CSV text. `dialect` holds options of csv.writer, and `header` may be None."""
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    if header:
        writer.writerow(header)
    writer.writerows(rows)
    return text.getvalue()


class IngestHarness:
    """Writes log files to a directory and ingests them.

    Attributes:
        directory: The directory for input and output files.
        output: The corpus directory of the latest ingest_log call.
        corpus: The corpus of the latest ingest_log call.
    """

    def __init__(self, directory):
        self.directory = directory
        self._output_numbers = itertools.count()

    def write_file(self, content, name="log.csv"):
        """Write text or bytes to the relative path `name`, and return the full path."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def ingest_log(self, source, excluded_days=(), **settings):
        """Ingest a log source or CSV text, assert that every row is accounted for, and return the report."""
        if isinstance(source, str) and "\n" in source:
            source = self.write_file(source)
        self.output = self.directory / f".prepared-{next(self._output_numbers)}"
        report = ingest_log(source, parse_settings(settings), self.output, excluded_days=excluded_days)
        self.corpus = Corpus.open(self.output)
        assert report.rows == report.events + sum(report.dropped.values())
        assert report.events == len(self.corpus.tokens) == sum(self.corpus.vocabulary["count"].to_pylist())
        return report

    @property
    def sessions(self):
        """The item ids of each session of the corpus."""
        item_ids = self.corpus.vocabulary["item"].take(self.corpus.tokens).to_pylist()
        return [item_ids[start:stop] for start, stop in itertools.pairwise(self.corpus.offsets)]

    @property
    def times(self):
        """The time of each event of the corpus, as a naive UTC datetime."""
        return self.corpus.times.astype("datetime64[us]").tolist()

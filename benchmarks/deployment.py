"""Simulates successive runs of one model with the pipeline's own stages, without Prefect or MLflow.

A log is a polars frame, as in `damage`.
"""

import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from trailvec.data.corpus import Corpus
from trailvec.evaluation import run_holdout_evaluation
from trailvec.gate.day_decisions import list_excluded_days
from trailvec.gate.decision import evaluate_gate
from trailvec.gate.pair_rules import read_pair_rules
from trailvec.gate.versions import ModelVersion
from trailvec.ingest import ingest_log
from trailvec.model import Model
from trailvec.model.finalization import finalize_model
from trailvec.pipeline.catalog_inputs import CatalogInputs
from trailvec.pipeline.fitting import refit_model
from trailvec.settings import parse_settings
from trailvec.simulation import write_log
from trailvec.utils.redaction import redact_settings


def simulate_rows(event_count, day_count, item_count=400, seed=0):
    """Return a simulated log that starts on 2025-03-01, with the columns user, item, time and event."""
    with tempfile.TemporaryDirectory() as directory:
        files = write_log(Path(directory), events=event_count, items=item_count, days=day_count, seed=seed)
        rows = pl.read_parquet(files)
    return rows.select(user="user_id", item="item_id", time="event_time", event="event_type")


def ingest_rows(rows, settings, excluded_days=()):
    """Return the ingestion report and the in-memory corpus of `rows`, without `excluded_days`."""
    with tempfile.TemporaryDirectory() as directory:
        report = ingest_log(rows.to_arrow(), settings, Path(directory), excluded_days=excluded_days)
        corpus = Corpus.open(Path(directory))
        return report, corpus.take_sessions(np.arange(corpus.session_count))  # The copy outlives the files.


def build_untrained_version(rows, settings):
    """Return version 1 of `rows` with placeholder vectors, which is all that the data checks need."""
    report, corpus = ingest_rows(rows, settings)
    vectors = np.ones((len(corpus.vocabulary), 2), np.float32)
    model = Model(corpus.vocabulary, vectors, vectors)
    metadata = model.metadata.with_changes(settings=redact_settings(settings), task=settings.task)
    return ModelVersion(
        replace(model, metadata=metadata), corpus=corpus, number=1, full_ingestion_report=report
    )


def train_version(rows, settings, excluded_days=(), catalog=None):
    """Return an unnumbered version trained on `rows` without `excluded_days`, with an Arrow `catalog`."""
    report, corpus = ingest_rows(rows, settings, excluded_days)
    corpus = CatalogInputs(catalog).attach_to_corpus(corpus, settings)
    holdout = run_holdout_evaluation(corpus, settings)
    model = refit_model(corpus, settings, holdout)
    ledger = report.model_dump(mode="json", exclude={"samples", "set_aside"})
    metadata = model.metadata.with_changes(ledger=ledger, settings=redact_settings(settings))
    return ModelVersion(
        finalize_model(replace(model, metadata=metadata), settings, catalog), holdout.model, corpus
    )


@dataclass
class Deployment:
    """The state that a registry would keep between runs.

    Attributes:
        settings: The settings of every run, by name.
        references: The champion, followed by any earlier champion that ranks better.
        day_decisions: The decisions on rejected days.
        version_count: The number of versions so far.
        training_seconds: The CPU time spent on training.
        gate_seconds: The CPU time spent in the gate.
    """

    settings: dict
    references: list = field(default_factory=list)
    day_decisions: dict = field(default_factory=dict)
    version_count: int = 0
    training_seconds: float = 0
    gate_seconds: float = 0

    def run(self, rows, catalog=None, **overrides):
        """Train on `rows` and `catalog` with `overrides` of the settings, and return the gate's decision."""
        settings, start_time = parse_settings(self.settings | overrides), time.process_time()
        candidate = train_version(rows, settings, list_excluded_days(self.day_decisions), catalog)
        self.training_seconds += time.process_time() - start_time
        return self.submit_candidate(candidate, **overrides)

    def submit_candidate(self, candidate, **overrides):
        """Gate `candidate` with setting `overrides`, promote it if it passes, and return the decision."""
        settings, start_time = parse_settings(self.settings | overrides), time.process_time()
        self.version_count += 1
        candidate = replace(candidate, number=self.version_count)
        pair_rules = read_pair_rules(settings)
        decision = evaluate_gate(candidate, self.references, settings, self.day_decisions, pair_rules)
        self.gate_seconds += time.process_time() - start_time
        self.day_decisions = self.day_decisions | decision.days.rejected
        if decision.status == "promoted":
            better_versions = [
                version for version in self.references if version.number == decision.audit.best
            ]
            self.references = [candidate, *better_versions]
        return decision

    def copy_state(self):
        """Return a deployment whose later runs do not affect this one."""
        return replace(self)

"""How the ingest stage treats the days that the gate has rejected."""

import pytest

from trailvec.data.day_decision import DayDecision
from trailvec.errors import NoEventsError
from trailvec.pipeline.cache import open_workspace
from trailvec.pipeline.stages import run_ingest_stage
from trailvec.settings import parse_settings
from trailvec.simulation import write_log
from trailvec.utils.store import Store


def test_log_of_only_rejected_days_is_read_once_their_rows_have_changed(tmp_path):
    log = tmp_path / "log"
    log.mkdir()
    write_log(log, events=600, items=100, days=2)
    settings = parse_settings({})
    with open_workspace(Store(tmp_path / "store"), "run", 10**9) as workspace:
        expected = run_ingest_stage(workspace, log, settings, {})
        days = expected.ingestion_report.days
        corrected = {day.day: DayDecision(reason="duplicates", fingerprint="previous") for day in days}
        assert (
            run_ingest_stage(workspace, log, settings, corrected).snapshot_digest == expected.snapshot_digest
        )
        unchanged = {day.day: DayDecision(reason="duplicates", fingerprint=day.fingerprint) for day in days}
        with pytest.raises(NoEventsError):
            run_ingest_stage(workspace, log, settings, unchanged)

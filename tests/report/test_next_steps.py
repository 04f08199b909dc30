"""The command that ends a report."""

import shlex
from datetime import UTC, datetime

import pytest
import synthetic_models

from trailvec.cli import _parse_arguments
from trailvec.model.metadata import EvaluationReport, MetricDifference, ModelMetadata
from trailvec.report import ComparisonContext, RegistryStatus
from trailvec.report.next_steps import choose_next_step

NOW = datetime(2025, 3, 1, tzinfo=UTC)


def format_command(metadata, status, champion, comparison=None):
    """Return the next step's command, after checking that the command line accepts it."""
    registry_status = RegistryStatus(NOW, champion, status, None, None)
    command = choose_next_step(metadata, registry_status, comparison).format_command(metadata)
    _parse_arguments(shlex.split(command)[1:])
    return command


@pytest.mark.parametrize(
    ("status", "champion", "rejected_days", "expected"),
    [
        ("promoted", 4, [], "serve"),
        ("promoted", 5, [], "compare 4 5"),
        ("challenger", 3, [], "compare 4 3"),
        ("held", 3, [], "promote 4"),
        ("rejected", 3, [], "promote 4"),
        ("rejected", 3, ["2025-02-27"], "accept 2025-02-27"),
    ],
)
def test_version_page_ends_in_the_command_for_its_status(status, champion, rejected_days, expected):
    metadata = ModelMetadata(
        model_version=4, settings={"name": "shop"}, gate={"rejected_days": rejected_days}
    )
    assert format_command(metadata, status, champion) == f"trailvec {expected} --name shop"


@pytest.mark.parametrize(
    ("low", "high", "other_version", "expected"),
    [
        (1, 2, 2, "promote 4"),
        (-2, -1, 2, "versions"),
        (-1, 1, 2, "experiment start ab-test --control 2 --treatment 4"),
        (1, 2, None, "experiment start ab-test --control 'old; lists.csv' --treatment 4"),
        (-2, -1, None, "tune LOG"),
    ],
)
def test_comparison_page_ends_in_the_command_for_its_winner(plain_model, low, high, other_version, expected):
    names = ("v4", "old; lists.csv")
    report = EvaluationReport.from_skip_reason("unused").with_changes(
        rankers={name: {"hit_rate_at_20": 0.5} for name in names},
        differences={names[1]: MetricDifference(metric="hit_rate_at_20", difference=0, low=low, high=high)},
    )
    other = synthetic_models.with_metadata(plain_model, model_version=other_version)
    comparison = ComparisonContext(names, other, report, "", is_external=False)
    assert (
        format_command(ModelMetadata(model_version=4), "challenger", 2, comparison) == f"trailvec {expected}"
    )

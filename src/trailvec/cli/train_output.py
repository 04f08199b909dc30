"""The text that commands print about a training run."""

import re
from itertools import groupby

from trailvec.cli.query_output import format_item
from trailvec.cli.tables import format_section
lazy from trailvec.flows.backfill import BackfillRun
lazy from trailvec.pipeline.result import SampleNeighbour, TrainResult

_EXAMPLE_ITEM_COUNT = 3
_SENTENCE_BOUNDARY = re.compile(r"(?<=\.) (?=[A-Z])")


def format_training_summary(result: TrainResult, example_query: str | None) -> str:
    """Return the ledger, verdict, sample lists and gate decision of result, followed by example_query."""
    sections = {
        "Reused": [", ".join(result.reused)],
        "Notes": result.choices,
        "Verdict": _SENTENCE_BOUNDARY.split(result.verdict),
        "Nearest": _format_neighbours(result.neighbours),
        "Change": [_describe_change(result.metrics)],
        "Gate": [_describe_status(result), *result.reasons, *result.notes, _suggest_next_step(result)],
        "Warning": [result.stale or "", *result.delivery_faults],
        "Model": [result.model_uri, result.model_dir],
        "Try": [example_query or ""],
    }
    lines = [result.summary]
    for heading, section_lines in sections.items():
        lines += format_section(heading, section_lines)
    return "\n".join(lines)


def format_backfill_line(run: BackfillRun) -> str:
    """Return one line for a run of a backfill."""
    cutoff = run.cutoff[: len("2026-01-31T18:00")].replace("T", " ")
    result = run.result
    if result is None:
        return f"{cutoff}  failed. {run.error_message}"
    status = f"{cutoff}  version {result.version} {result.status}."
    return " ".join([status, *result.reasons, *result.delivery_faults])


def _describe_change(metrics: dict[str, float]) -> str:
    """Return how far the version differs from the previous champion, or "" if there was none."""
    phrases = []
    if "drift" in metrics:
        phrases.append(f"drift {metrics['drift']:.3f}")
    if "neighbour_churn" in metrics:
        phrases.append(f"{metrics['neighbour_churn']:.0%} of neighbours changed")
    return ", ".join(phrases)


def _describe_status(result: TrainResult) -> str:
    if result.promoted:
        return f"Version {result.version} is the champion."
    sentences = [f"Version {result.version} is {'REJECTED' if result.reasons else 'registered'}."]
    if result.is_challenger:
        sentences.append("It has the alias challenger.")
    if result.champion:
        sentences.append(f"Version {result.champion} is still the champion.")
    return " ".join(sentences)


def _suggest_next_step(result: TrainResult) -> str:
    if result.status == "challenger":
        return f"It passed the gate. To use it, run `trailvec promote {result.version}`."
    if result.rejected_days and not result.is_challenger:
        return "Later runs exclude a rejected day until its data changes or you run `trailvec accept DAY`."
    return f"To use it anyway, run `trailvec promote {result.version}`." if result.reasons else ""


def _format_neighbours(rows: list[SampleNeighbour]) -> list[str]:
    """Return the lists of a few items, spread over the more popular half of the sampled items."""
    item_lists = [list(item_rows) for _, item_rows in groupby(rows, lambda row: row["item"])]
    stride = 1 + len(item_lists) // (2 * _EXAMPLE_ITEM_COUNT)
    lines = []
    for item_rows in item_lists[::stride][:_EXAMPLE_ITEM_COUNT]:
        lines.append(format_item(item_rows[0]["item"], item_rows[0]["label"]))
        for row in item_rows:
            lines.append(f"  {row['score']:5.2f}  {format_item(row['neighbour'], row['neighbour_label'])}")
    return lines

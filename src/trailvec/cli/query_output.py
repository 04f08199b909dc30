"""Format ranked lists and explanations, as terminal text and as JSON values."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trailvec.cli.exit_status import EXIT_FAILED
from trailvec.cli.options import CommandResult
from trailvec.model import Model, Result
from trailvec.model.unknown_items import QueryOutcome
lazy from trailvec.model.explain import Cooccurrence, Explanation

_EXPLANATION_INDENT = " " * 10
"""The width of the column of headings in an explanation."""
_REASON_TEMPLATES = frozendict(
    seen="in the query",
    together="often with {item}",
    similar="similar to {item}",
    weak="weakly related to {item}",
    trending="a recent best seller",
    unknown="not in the model",
)


def format_results(
    model: Model, queries: list[list[str]], outcomes: Sequence[QueryOutcome], is_batch: bool
) -> CommandResult:
    """Return the output of a query command. Its exit status is that of a failure if any query failed.

    Args:
        model: The model that supplies the labels.
        queries: The item ids of each query.
        outcomes: The results of each query, or its error.
        is_batch: True if the JSON value lists each query with its results, and False if it is the results of
            the only query.
    """
    ranked_lists = [[] if isinstance(outcome, Exception) else outcome for outcome in outcomes]
    query_ids = list({item_id for query in queries for item_id in query})
    item_ids = query_ids + list({result.item for results in ranked_lists for result in results})
    labels = dict(zip(item_ids, model.labels(item_ids), strict=True))
    query_indices = model.retriever.id_map.lookup_indices(query_ids).tolist()
    query_lines = {
        item_id: format_item(item_id, labels[item_id] if item_index >= 0 else "(unknown)")
        for item_id, item_index in zip(query_ids, query_indices, strict=True)
    }

    records: list[dict[str, Any]] = []
    paragraphs = []
    for query, outcome, results in zip(queries, outcomes, ranked_lists, strict=True):
        labelled_results = [result.to_dict() | {"label": labels[result.item]} for result in results]
        records.append({"query": query, "results": labelled_results})
        if isinstance(outcome, Exception):
            records[-1]["error"] = str(outcome)
            print(f"trailvec: {outcome}", file=sys.stderr)
        lines = [query_lines[item_id] for item_id in query] + _format_result_lines(results, labels)
        paragraphs.append("\n".join(lines))
    output = CommandResult(records if is_batch else records[0]["results"], "\n\n".join(paragraphs))
    has_errors = any("error" in record for record in records)
    return replace(output, exit_status=EXIT_FAILED) if has_errors else output


def format_explanation(explanation: Explanation, snapshot_error: str) -> CommandResult:
    """Return the output of explain.

    Args:
        explanation: The result of `model.explain.explain`, which is also the JSON value.
        snapshot_error: Why the training sessions could not be read. It is shown if there are no counts.
    """
    lines = []
    for letter, item in zip("AB", explanation["items"], strict=True):
        origin = f"{item['events']:,} events" if item["events"] else "inferred from its attributes"
        lines.append(f"{letter}  {format_item(item['item'], item['label'])}  ({origin})")

    scores = ", ".join(f"{name} {value:.3f}" for name, value in explanation["scores"].items())
    stored_score = explanation["similar"]
    lines += [
        "",
        f"Scores    {scores}",
        f"{_EXPLANATION_INDENT}the vectors rank neighbours by {stored_score['score']}: "
        f"{stored_score['value']:.3f}",
    ]

    if explanation["together"]:
        lines += _format_cooccurrence(explanation["together"])
        lines.append("Contexts  Items that occur near both, with their event counts near A and near B:")
    else:
        lines.append(f"Together  not counted. {snapshot_error}")
        lines.append("Contexts  Items that the vectors predict near both:")
    for context in explanation["shared_contexts"]:
        counts = "".join(f"{count:>7,} " for count in context["events_near"] or ())
        lines.append(f"{_EXPLANATION_INDENT}{counts}{format_item(context['item'], context['label'])}")
    if not explanation["shared_contexts"]:
        lines.append(f"{_EXPLANATION_INDENT}none")
    return CommandResult(explanation, "\n".join(lines))


def format_item(item_id: str, label: str | None) -> str:
    """Return an id and its label on one line, with non-printable characters escaped.

    Args:
        item_id: The id, or other text from a log.
        label: The label, if there is one.
    """
    text = f"{item_id}  {label.strip()}" if label else item_id
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _format_result_lines(results: list[Result], labels: Mapping[str, str | None]) -> list[str]:
    if not results:
        return ["      No results."]
    id_width = max(len(result.item) for result in results)
    lines = []
    for rank, result in enumerate(results, 1):
        item_text = format_item(result.item.ljust(id_width), labels[result.item])
        source_text = "" if result.source in ("learned", "trending") else f"  [{result.source}]"
        lines.append(f"{rank:4}. {result.score:6.3f}  {item_text}{source_text}{_format_details(result)}")
    return lines


def _format_details(result: Result) -> str:
    """Return a result's fields, other than its label, and its reason, each preceded by two spaces."""
    fields = result.fields or {}
    details = [f"{name}={json.dumps(fields[name], ensure_ascii=False)}" for name in fields if name != "label"]
    if result.reason:
        details.append(f"({_REASON_TEMPLATES[result.reason['type']].format(item=result.reason['item'])})")
    return "".join(f"  {format_item(detail, None)}" for detail in details)


def _format_cooccurrence(counts: Cooccurrence) -> list[str]:
    lift_text = f", a lift of {counts['lift']:,.1f}" if counts["lift"] else ""
    return [
        f"Together  in {counts['with_both']:,} sessions, against {counts['by_chance']:,.1f} expected "
        f"if independent{lift_text}",
        f"{_EXPLANATION_INDENT}A is in {counts['with_first']:,} and B in {counts['with_second']:,} of "
        f"{counts['sessions']:,} sessions",
    ]

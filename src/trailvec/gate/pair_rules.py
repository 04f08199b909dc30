"""Reads and checks the settings `required_pairs` and `forbidden_pairs`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from trailvec.data.ragged import find_indices
from trailvec.errors import DataError
from trailvec.gate import thresholds
from trailvec.gate.list_statistics import rank_similar_items
from trailvec.gate.results import CheckResult, FailureCode, NoteCode
from trailvec.ingest import read_table
from trailvec.model import Model
from trailvec.model.audit import PairCheck
from trailvec.settings import Settings

MAX_REPORTED_VIOLATIONS = 3
"""Violated rules that are reported one by one. The others are only counted."""


class PairRule(NamedTuple):
    """The rule that `neighbour` must be among the similar items of `item` if `required`, or must not be."""

    item: str
    neighbour: str
    required: bool


def read_pair_rules(settings: Settings) -> list[PairRule]:
    """Return the distinct rules in the files that `settings` names. A forbidden pair gives one each way.

    Call it before training, so that an invalid file fails early.

    Raises:
        DataError: If a file lacks the column `item` or `neighbour`, or a value in one of them.
    """
    rules = []
    for item, neighbour in _read_pairs("required_pairs", settings):
        rules.append(PairRule(item, neighbour, required=True))
    for item, neighbour in _read_pairs("forbidden_pairs", settings):
        rules += [PairRule(item, neighbour, required=False), PairRule(neighbour, item, required=False)]
    return list(dict.fromkeys(rules))


def check_pair_rules(model: Model, rules: Sequence[PairRule]) -> tuple[list[PairCheck], list[CheckResult]]:
    """Look up each rule's neighbour in the similar items of its item.

    Args:
        model: The candidate's final model.
        rules: The result of `read_pair_rules`.

    Returns:
        The neighbour's rank for each rule, and the results that report violations and unknown items.
    """
    if not rules:
        return [], []
    item_ids, neighbour_ids, _ = zip(*rules, strict=True)
    neighbour_indices = find_indices(pa.array(neighbour_ids), model.retriever.item_table["item"]).tolist()
    lists = rank_similar_items(model, pa.array(item_ids), thresholds.FORBIDDEN_PAIR_K).tolist()
    checks, unknown_ids = [], set()
    for rule, neighbour_index, ranked_items in zip(rules, neighbour_indices, lists, strict=True):
        top_items = ranked_items[: thresholds.AUDIT_K] if rule.required else ranked_items
        is_listed = neighbour_index >= 0 and neighbour_index in top_items
        rank = top_items.index(neighbour_index) + 1 if is_listed else None
        checks.append(PairCheck(**rule._asdict(), rank=rank))
        if neighbour_index < 0 and not rule.required:
            unknown_ids.add(rule.neighbour)
    results = list(_report_violations([check for check in checks if not check.holds]))
    if unknown_ids:
        results.append(
            CheckResult(NoteCode.UNKNOWN_FORBIDDEN_ITEMS, len(unknown_ids), subjects=(min(unknown_ids),))
        )
    return checks, results


def _read_pairs(setting_name: str, settings: Settings) -> list[tuple[str, str]]:
    """Return the item id and the neighbour id in each row of the file that `setting_name` names."""
    path = getattr(settings, setting_name)
    if path is None:
        return []
    table = read_table(path, settings.model_copy(update={"item": "item", "label": None}))
    if not {"item", "neighbour"} <= set(table.column_names):
        raise DataError(
            f"The file of {setting_name} needs the columns item and neighbour, named in its header line."
        )
    item_ids = table["item"].cast(pa.string()).to_pylist()
    neighbour_ids = table["neighbour"].cast(pa.string()).to_pylist()
    if not (all(item_ids) and all(neighbour_ids)):
        raise DataError(f"A row of {setting_name} has an empty item or neighbour. Fix or remove the row.")
    return list(zip(item_ids, neighbour_ids, strict=True))


def _report_violations(violations: Sequence[PairCheck]) -> Iterator[CheckResult]:
    for check in violations[:MAX_REPORTED_VIOLATIONS]:
        item_ids = check.item, check.neighbour
        if check.rank is None:
            yield CheckResult(FailureCode.REQUIRED_PAIR, threshold=thresholds.AUDIT_K, subjects=item_ids)
        else:
            max_rank = thresholds.FORBIDDEN_PAIR_K
            yield CheckResult(FailureCode.FORBIDDEN_PAIR, check.rank, max_rank, subjects=item_ids)
    if len(violations) > MAX_REPORTED_VIOLATIONS:
        yield CheckResult(FailureCode.MORE_PAIR_RULES, len(violations) - MAX_REPORTED_VIOLATIONS)

"""Add to results what a page needs to render them: catalogue fields, and the reason for each result."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import IntArray
from trailvec.errors import DataError
from trailvec.model.results import DetailedResult, Result
from trailvec.model.retriever import Retriever
lazy from trailvec.model.reasons import find_reasons

LABEL_FIELD = "label"


@dataclass(frozen=True)
class DetailOptions:
    """The details that a caller requests.

    Attributes:
        field_names: The distinct names of the fields, or None for no fields.
        has_reasons: Whether each result gets its reason.
    """

    field_names: list[str] | None
    has_reasons: bool

    @classmethod
    def from_arguments(
        cls, retriever: Retriever, fields: Iterable[str] | None, reasons: bool
    ) -> DetailOptions:
        """Return the validated options, so that an invalid field fails before any ranking.

        Args:
            retriever: The model's retriever.
            fields: "label" and the names of catalogue attributes. A single name may be given as text.
            reasons: Whether each result gets its reason.

        Raises:
            DataError: The model has no such field.
        """
        if fields is None:
            return cls(None, reasons)
        names = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
        available_names = list(dict.fromkeys([LABEL_FIELD, *retriever.attributes.names]))
        for name in names:
            if name not in available_names:
                remedy = "" if retriever.attributes.names else " Train it with a catalog for attributes."
                raise DataError(
                    f"fields cannot hold {name!r:.80}. The model has: {', '.join(available_names)}.{remedy}"
                )
        return cls(list(dict.fromkeys(names)), reasons)

    def add_details(
        self, retriever: Retriever, list_type: str, queries: Queries | None, result_lists: list[list[Result]]
    ) -> list[list[Result]]:
        """Return the results with the requested details, or `result_lists` itself if there are none.

        Args:
            retriever: The model's retriever.
            list_type: The list type whose vectors ranked the results.
            queries: The query of each list, or None if the queries were vectors.
            result_lists: The results of each query.
        """
        if self.field_names is None and not self.has_reasons:
            return result_lists
        results = [result for results in result_lists for result in results]
        item_indices = retriever.id_map.lookup_indices([result.item for result in results])
        details: dict[str, Iterable[Any]] = {}
        if self.field_names is not None:
            details["fields"] = _read_fields(retriever, self.field_names, item_indices)
        if self.has_reasons:
            details["reason"] = find_reasons(retriever, list_type, queries, result_lists, item_indices)
        detailed_results = (
            DetailedResult.from_result(result, **dict(zip(details, values, strict=True)))
            for result, *values in zip(results, *details.values(), strict=True)
        )
        return [[next(detailed_results) for _ in results] for results in result_lists]


NO_DETAILS = DetailOptions(field_names=None, has_reasons=False)


def _read_fields(retriever: Retriever, names: list[str], item_indices: IntArray) -> list[dict[str, Any]]:
    """Return the fields of each item. All values of an unknown item, with the index -1, are None."""
    rows: list[dict[str, Any]] = [dict.fromkeys(names) for _ in item_indices]
    known_positions = np.flatnonzero(item_indices >= 0)
    known_indices = item_indices[known_positions]
    values: list[Any]
    for name in names:
        if name == LABEL_FIELD:
            values = retriever.get_labels(known_indices)
        else:
            values = retriever.attributes.get_values(name, known_indices)
        for position, value in zip(known_positions.tolist(), values, strict=True):
            rows[position][name] = value
    return rows

"""Ranking features: their registry, and the extraction of a feature matrix.

A group of features is one function in a module of this package, decorated with `register_features`. The same
function serves ranker training and queries. A ranker is kept when the model under it is refitted on more
events, so a feature must be insensitive to the log's size: a fraction, a cosine, a rank or a logarithm.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trailvec.data.queries import DEFAULT_QUERY_TYPES, QueryType
from trailvec.data.ragged import FloatArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.memoization import memoize
from trailvec.ranking.tables import RankingTables
from trailvec.utils.plugins import import_submodules

type FeatureValues = NDArray[Any] | Sequence[NDArray[Any]]
"""Finite values [feature, candidate] in the order of a group's names, or [candidate] for one feature."""
type FeatureFunction = Callable[[CandidateSet], FeatureValues]

MISSING_VALUE = -1
"""The value of a feature whose input, such as times or event types, the query lacks."""


@dataclass(frozen=True)
class FeatureGroup:
    """A feature function, with the arguments of `register_features`."""

    names: tuple[str, ...]
    compute_values: FeatureFunction
    required_arrays: tuple[str, ...]
    query_types: tuple[QueryType, ...]
    recency_names: tuple[str, ...]
    reads_event_details: bool


_GROUPS: dict[str, FeatureGroup] = {}
"""The group of each feature name."""


def register_features(
    *names: str,
    required_arrays: tuple[str, ...] = (),
    query_types: tuple[QueryType, ...] = DEFAULT_QUERY_TYPES,
    recency_names: tuple[str, ...] = (),
    reads_event_details: bool = False,
) -> Callable[[FeatureFunction], FeatureFunction]:
    """Return a decorator that registers a feature function.

    Args:
        names: The features that it computes. Models store these names, so they must not change.
        required_arrays: A new ranker uses the features only if its model has these learned arrays.
        query_types: A new ranker uses the features only for these query types.
        recency_names: Those of `names` that depend on when the log's sessions occurred.
        reads_event_details: Whether it reads a session query's times or event types. Evaluation reuses the
            other features for the same query without those.
    """

    def register_function(function: FeatureFunction) -> FeatureFunction:
        group = FeatureGroup(
            names, function, required_arrays, query_types, recency_names, reads_event_details
        )
        _GROUPS.update(dict.fromkeys(names, group))
        return function

    return register_function


def list_usable_features(tables: RankingTables, query_type: QueryType) -> list[str]:
    """Return the sorted names of the features that a new ranker uses with `tables` for `query_type`."""
    import_submodules(__name__)
    return sorted(
        name
        for name, group in _GROUPS.items()
        if tables.has_arrays(group.required_arrays) and query_type in group.query_types
    )


def list_recency_features() -> set[str]:
    """Return the names of the features that depend on when the log's sessions occurred."""
    import_submodules(__name__)
    return {name for name, group in _GROUPS.items() if name in group.recency_names}


class FeatureExtractor:
    """Computes the feature matrix of a candidate set.

    Args:
        names: The requested features. The other features of their groups are computed too.

    Attributes:
        feature_indices: The matrix row of each computed feature, in row order.
    """

    def __init__(self, names: Iterable[str]) -> None:
        import_submodules(__name__)
        self._groups = list(dict.fromkeys(_GROUPS[name] for name in names))
        computed_names = [name for group in self._groups for name in group.names]
        self.feature_indices = {name: row for row, name in enumerate(computed_names)}

    def __call__(self, candidate_set: CandidateSet) -> FloatArray:
        """Return float32 [feature, candidate] for `candidate_set`."""
        values = np.empty((len(self.feature_indices), len(candidate_set.candidates.values)), np.float32)
        start = 0
        for group in self._groups:
            stop = start + len(group.names)
            if group.reads_event_details:
                group_values = group.compute_values(candidate_set)
            else:
                group_values = _compute_once(candidate_set, group.compute_values)
            if isinstance(group_values, list):  # Assigning a list would first copy it into one array.
                for row, row_values in zip(range(start, stop), group_values, strict=True):
                    values[row] = row_values
            else:
                values[start:stop] = group_values
            start = stop
        return values


@memoize
def _compute_once(candidate_set: CandidateSet, function: FeatureFunction) -> FeatureValues:
    return function(candidate_set)

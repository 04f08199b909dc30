"""Full, dense EASE with recency and group-size weights: a rival that shares no code with trailvec."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import inv

type WeightedItems = Mapping[str, float]

RANKING_BATCH_SIZE = 2000


class DenseEase:
    """EASE over every item of some groups.

    Args:
        groups: For each basket or user, the age of each item, as a fraction of the log.
        half_life: The age that halves a weight.
        size_exponent: A group of n items weighs n ** -size_exponent.
        penalty: The L2 penalty, in occurrences of mean weight.
    """

    def __init__(
        self, groups: Sequence[WeightedItems], half_life: float, size_exponent: float, penalty: float
    ) -> None:
        self.items = sorted({item for group in groups for item in group})
        self._indices = {item: index for index, item in enumerate(self.items)}
        matrix = self._build_matrix(groups)
        sizes = np.diff(matrix.indptr)
        weights = 0.5 ** (matrix.data / half_life) * sizes.repeat(sizes) ** -float(size_exponent)
        matrix.data = np.sqrt(weights / weights.mean()).astype(np.float32)
        gram = (matrix.T @ matrix).toarray()
        gram[np.diag_indices(len(gram))] += penalty
        inverse = inv(gram, overwrite_a=True, check_finite=False, assume_a="pos")
        self._weights = np.ascontiguousarray(inverse / -inverse.diagonal())
        np.fill_diagonal(self._weights, 0)

    def rank_items(self, queries: Sequence[WeightedItems], k: int) -> list[list[str]]:
        """Return the k best items for each query, without its own."""
        lists = []
        for start in range(0, len(queries), RANKING_BATCH_SIZE):
            matrix = self._build_matrix(queries[start : start + RANKING_BATCH_SIZE])
            scores = matrix @ self._weights
            scores[matrix.tocoo().coords] = -np.inf
            best = np.argpartition(-scores, k, axis=1)[:, :k]
            best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)
            lists += [[self.items[index] for index in row] for row in best.tolist()]
        return lists

    def _build_matrix(self, rows: Sequence[WeightedItems]) -> sparse.csr_array:
        known_rows = [[item for item in row if item in self._indices] for row in rows]
        values = [row[item] for row, items in zip(rows, known_rows, strict=True) for item in items]
        columns = [self._indices[item] for items in known_rows for item in items]
        offsets = np.cumsum([0, *map(len, known_rows)])
        return sparse.csr_array((np.float32(values), columns, offsets), (len(rows), len(self.items)))


def tune_parameters(grid: Mapping[str, Sequence[float]], score: Callable[..., float]) -> dict[str, float]:
    """Return the parameters with the highest `score`, tuned one at a time from the first value of each."""
    best = {name: values[0] for name, values in grid.items()}
    best_score = score(**best)
    for name, values in grid.items():
        for value in values[1:]:
            trial_score = score(**best | {name: value})
            if trial_score > best_score:
                best, best_score = best | {name: value}, trial_score
    return best

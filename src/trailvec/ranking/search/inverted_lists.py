"""The adapter to faiss: inverted lists of product-quantised keys.

Each key is stored in two lists, as in SOAR (Sun et al., 2023). The bias is stored as the last coordinate of a
key and the query has 1 there, so that their dot product includes the bias. With a popularity bias, a stock
IndexIVFPQFastScan took four times as long per batch to reach the same recall on 200,000 clustered keys.
"""

from typing import Any, cast

import numpy as np
lazy import faiss

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.search.exact import find_top_k
from trailvec.ranking.search.spaces import normalize_rows

LISTS_PER_KEY = 2
_COLUMNS_PER_CODE = 2
_BITS_PER_CODE = 4
"""The code size that faiss's fast scan requires."""
_TRAINING_KEYS_PER_LIST = 32
_KMEANS_ITERATIONS = 10
_CANDIDATE_LIST_COUNT = 12
"""A key's two lists are chosen among this many nearest centroids."""
_MAX_BATCH_VALUES = 1 << 19
"""Key coordinates that are added to the index at a time."""


class InvertedLists:
    """A deserialised faiss index, which threads may search concurrently.

    Args:
        data: The result of `build_inverted_lists`.
    """

    def __init__(self, data: IntArray) -> None:
        self._index = cast(Any, faiss.deserialize_index(np.asarray(data)))  # Its stub is the base class.
        self._centroids: FloatArray = self._index.quantizer.reconstruct_n()
        self.list_count: int = self._index.nlist

    def search_shortlist(self, queries: FloatArray, size: int, probe_count: int) -> IntArray:
        """Return int64 [query, size], the best items by their compressed keys, with repeats and -1.

        Args:
            queries: float32 [query, dim].
            size: Slots per query.
            probe_count: The number of lists to scan for each query.
        """
        queries = _append_bias_column(queries, 1, self._index.d)
        # faiss takes twice as long to choose the lists.
        nearest_lists = find_top_k(queries, self._centroids, probe_count, threads=1)
        list_indices, list_scores = map(np.ascontiguousarray, nearest_lists)
        item_indices = np.empty((len(queries), size), np.int64)
        scores = np.empty((len(queries), size), np.float32)
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = probe_count
        previous_threads = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)  # The setting is thread-local, and batches already run in parallel.
        # search_preassigned takes no parameters, so threads would have to share the index's own nprobe.
        self._index.search_preassigned_c(
            len(queries),
            faiss.swig_ptr(queries),
            size,
            *map(faiss.swig_ptr, (list_indices, list_scores, scores, item_indices)),
            False,  # store_pairs
            parameters,
        )
        faiss.omp_set_num_threads(previous_threads)
        return item_indices


def build_inverted_lists(keys: FloatArray, bias: FloatArray | None, list_count: int, seed: int) -> IntArray:
    """Return a faiss index of the keys, serialised as uint8.

    Args:
        keys: float32 [item, dim].
        bias: float32 [item].
        list_count: The number of clusters.
        seed: Selects the keys on which the clusters and the codes are trained.
    """
    code_count = -(-keys.shape[1] // _COLUMNS_PER_CODE) + (bias is not None)
    width = code_count * _COLUMNS_PER_CODE
    centred_bias = np.zeros(len(keys), np.float32) if bias is None else bias - bias.mean()
    permutation = np.random.default_rng(seed).permutation(len(keys))
    sample = np.sort(permutation[: _TRAINING_KEYS_PER_LIST * list_count])
    # Clustering ignores the bias. Otherwise every query would probe the lists of popular items first.
    kmeans = faiss.Kmeans(
        width, list_count, niter=_KMEANS_ITERATIONS, spherical=True, min_points_per_centroid=1
    )
    kmeans.train(_append_bias_column(keys[sample], 0, width))
    index = faiss.IndexIVFPQ(
        kmeans.index, width, list_count, code_count, _BITS_PER_CODE, faiss.METRIC_INNER_PRODUCT
    )
    index.train(_append_bias_column(keys[sample], centred_bias[sample], width))
    batch_size = _MAX_BATCH_VALUES // width
    for start in range(0, len(keys), batch_size):
        batch = slice(start, start + batch_size)
        vectors = _append_bias_column(keys[batch], centred_bias[batch], width)
        item_indices = np.arange(start, start + len(vectors))
        directions = normalize_rows(_append_bias_column(keys[batch], 0, width))
        for list_indices in _assign_lists(directions, kmeans):
            index.add_core(len(vectors), *map(faiss.swig_ptr, (vectors, item_indices, list_indices)))
    return faiss.serialize_index(faiss.IndexIVFPQFastScan(index))


def _append_bias_column(vectors: FloatArray, bias: FloatArray | float, width: int) -> FloatArray:
    """Return `vectors` padded to `width` columns. If there is padding, its last column holds `bias`."""
    padded = np.zeros((len(vectors), width), np.float32)
    padded[:, -1] = bias
    padded[:, : vectors.shape[1]] = vectors
    return padded


def _assign_lists(directions: FloatArray, kmeans: Any) -> tuple[IntArray, IntArray]:
    """Return each unit vector's nearest list, and a second near list with a residual in another direction.

    Few queries then miss both lists.
    """
    cosines, list_indices = kmeans.index.search(directions, _CANDIDATE_LIST_COUNT)
    residuals = directions[:, None] - cosines[:, :1, None] * kmeans.centroids[list_indices]
    projections = np.einsum("rd,rcd->rc", normalize_rows(residuals[:, 0]), residuals[:, 1:])
    losses = projections**2 - 2 * cosines[:, :1] * cosines[:, 1:]
    second_ranks = 1 + losses.argmin(axis=1)
    return list_indices[:, 0].copy(), list_indices[np.arange(len(directions)), second_ranks]

"""Training examples for a softmax ranker: the features of each case's target and of sampled negatives."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray, compute_offsets
from trailvec.evaluation.case_ranking import deduplicate_queries
from trailvec.evaluation.validation import ValidationSet
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.engine import RANKING_BATCH_SIZE
from trailvec.ranking.features import FeatureExtractor
from trailvec.ranking.scoring import generate_candidates
from trailvec.ranking.search.batching import map_batches
from trailvec.utils.jit import compile_kernel

NEGATIVES_PER_CASE = 9
"""The default expected number of sampled candidates for each case."""
SAMPLING_EXPONENT = 0.7
"""Candidates are sampled by their probability to this power, so that improbable ones are included too."""
SCORED_FRACTION, UNIFORM_FRACTION = 0.8, 0.2
"""The weights of that distribution and of the uniform one in the mixture that is sampled."""
MIN_RELATIVE_LOGIT = -60
"""The floor of a score below its case's highest, which keeps float32 probabilities from underflowing."""


@dataclass(frozen=True)
class RankerExamples:
    """Sampled candidates, grouped by case. The first row of each case is its target.

    Attributes:
        feature_names: The name of each column of `features`.
        features: The feature values, float32, shape (rows, features).
        offsets: Case i has the rows offsets[i]:offsets[i + 1]. Shape (cases + 1,).
        initial_scores: The ranker's current score, less the log of the row's sampling probability, shape
            (rows,). With that correction, a softmax over the sample estimates the one over all candidates.
        weights: Each case's weight, with a mean of 1. Shape (cases,).
        coverage: The weighted fraction of all cases whose target was a candidate. Only those are included.
    """

    feature_names: tuple[str, ...]
    features: FloatArray
    offsets: IntArray
    initial_scores: FloatArray
    weights: FloatArray
    coverage: float

    def __len__(self) -> int:
        return len(self.weights)

    def list_varying_features(self) -> list[str]:
        """Return the names of the features that are not constant."""
        ranges = np.ptp(self.features, axis=0)
        return [name for name, value_range in zip(self.feature_names, ranges, strict=True) if value_range > 0]


def collect_examples(
    validation: ValidationSet,
    ranker: RankerConfig,
    feature_names: Sequence[str],
    seed: int,
    negatives_per_case: int = NEGATIVES_PER_CASE,
) -> RankerExamples:
    """Return examples whose candidates and features come from the code that serves requests.

    Args:
        validation: The model and the cases.
        ranker: Its sources generate the candidates, and its weights score them for sampling.
        feature_names: The features to collect.
        seed: The seed of the sampling.
        negatives_per_case: The expected number of sampled candidates for each case.
    """
    cases, extractor = validation.cases, FeatureExtractor([*feature_names, *ranker.weights])
    columns = [extractor.feature_indices[name] for name in feature_names]
    weights = np.array([ranker.weights.get(name, 0) for name in extractor.feature_indices], np.float32)
    queries, query_indices = deduplicate_queries(cases, validation.list_type)
    cases_by_query = RaggedArray(
        np.argsort(query_indices, kind="stable"), compute_offsets(np.bincount(query_indices))
    )

    def collect_batch(start: int, stop: int) -> tuple[FloatArray, IntArray, FloatArray, FloatArray]:
        batch_cases = cases_by_query.take_rows(np.arange(start, stop))
        candidate_set = generate_candidates(
            validation.tables, ranker, queries.take_queries(np.arange(start, stop))
        )
        case_candidates = candidate_set.candidates.take_rows(batch_cases.row_indices)
        matching_rows = _find_target_rows(case_candidates, cases.targets[batch_cases.values])
        covered = case_candidates.row_indices[matching_rows]
        if not len(covered):
            return np.empty((0, len(columns)), np.float32), covered, np.empty(0), np.empty(0)
        case_indices = batch_cases.values[covered]
        # Features are computed once for each query that has a target among its candidates.
        covered_queries, case_queries = np.unique_inverse(batch_cases.row_indices[covered])
        batch, candidates = candidate_set.batch, candidate_set.candidates.take_rows(covered_queries)
        batch = QueryBatch(batch.tables, batch.base, batch.queries.take_queries(covered_queries))
        values = extractor(CandidateSet(batch, candidates))
        positions = RaggedArray.from_ranges(
            candidates.offsets[case_queries], candidates.offsets[case_queries + 1]
        )
        scores = np.einsum("f,fc->c", weights, values)[positions.values]
        target_rows = _find_target_rows(case_candidates.take_rows(covered), cases.targets[case_indices])
        draws = np.random.default_rng([seed, start]).random(len(scores))
        rows, row_counts, initial_scores = _sample_rows(
            scores, positions.offsets, target_rows, draws, negatives_per_case
        )
        return (
            values.take(positions.values[rows], axis=1)[columns].T,
            row_counts,
            initial_scores,
            cases.weights[case_indices],
        )

    batches = map_batches(collect_batch, len(queries), RANKING_BATCH_SIZE, validation.thread_count)
    features, row_counts, initial_scores, case_weights = map(np.concatenate, zip(*batches, strict=True))
    coverage = float(case_weights.sum() / cases.weights.sum())
    case_weights *= len(case_weights) / max(case_weights.sum(), 1e-30)
    return RankerExamples(
        tuple(feature_names), features, compute_offsets(row_counts), initial_scores, case_weights, coverage
    )


@compile_kernel
def compute_softmax_loss(
    scores: FloatArray, offsets: IntArray, weights: FloatArray
) -> tuple[FloatArray, float]:
    """Return each row's probability within its case, and the targets' weighted negative log-likelihood.

    Args:
        scores: Each row's logit, shape (rows,). The first row of a case is its target.
        offsets: The first row of each case, and the end of the last. Shape (cases + 1,).
        weights: Each case's weight, shape (cases,).
    """
    probabilities, loss = np.empty(len(scores), np.float32), 0.0
    for case in range(len(weights)):
        start, stop, total = offsets[case], offsets[case + 1], 0.0
        max_score = scores[start:stop].max()
        for row in range(start, stop):
            probabilities[row] = np.exp(np.float32(max(scores[row] - max_score, MIN_RELATIVE_LOGIT)))
            total += probabilities[row]
        for row in range(start, stop):
            probabilities[row] /= total
        loss += weights[case] * (np.log(total) + max_score - scores[start])
    return probabilities, loss


def _find_target_rows(candidates: RaggedArray, targets: IntArray) -> IntArray:
    """Return the positions in `candidates.values` of the items that are their row's target."""
    return np.flatnonzero(candidates.values == targets[candidates.row_indices])


@compile_kernel
def _sample_rows(
    scores: FloatArray, offsets: IntArray, target_rows: IntArray, draws: FloatArray, negatives_per_case: int
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return each case's target and sampled rows, their number per case, and their corrected scores."""
    rows = np.empty(len(scores), np.int64)
    corrected_scores = np.empty(len(scores))
    row_counts = np.zeros(len(target_rows), np.int64)
    count = 0
    for case, target_row in enumerate(target_rows):
        start, stop = offsets[case], offsets[case + 1]
        weights = np.exp(SAMPLING_EXPONENT * (scores[start:stop] - scores[start:stop].max()))
        probabilities = np.minimum(
            negatives_per_case
            * (SCORED_FRACTION * weights / weights.sum() + UNIFORM_FRACTION / len(weights)),
            1,
        )
        case_start = count
        rows[count] = target_row
        corrected_scores[count] = scores[target_row] - np.log(probabilities[target_row - start])
        count += 1
        for row in range(start, stop):
            if row != target_row and draws[row] < probabilities[row - start]:
                rows[count] = row
                corrected_scores[count] = scores[row] - np.log(probabilities[row - start])
                count += 1
        row_counts[case] = count - case_start
    return rows[:count], row_counts, corrected_scores[:count]

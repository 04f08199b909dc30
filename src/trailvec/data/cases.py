"""Sampling of cases, each a query and its target item, from one period of a corpus."""

from dataclasses import dataclass, replace

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray, compute_offsets, expand_ranges

MAX_QUERY_LENGTH = 200
"""Events. A longer session keeps its latest, and a larger basket a random subset."""
EVALUATION_CASES_PER_BASKET = 5
TRAINING_CASES_PER_BASKET = 30
MAX_TRAINING_TARGETS_PER_QUERY = 4
_BASKET_ITEMS_PER_TARGET = 4
"""A training query hides at most one in this many of its basket's items, or else one item."""
NEIGHBOUR_RADIUS = 10
"""The greatest distance, in events, between the query item and the target of a neighbour case."""
_MAX_SAMPLED_BASKET_EVENTS = 5_000_000
"""Bounds the memory of sampling from large baskets."""
_SEEN_OVERSAMPLING = 4
"""Under exclude_seen, this multiple of max_cases is sampled, because repeats are then dropped."""
_REPEATS_PER_NEW_TARGET, _MIN_SAMPLED_REPEATS = 0.5, 4000
"""Limits on the training cases whose target is in their query. A ranker learns those from few examples."""
_QUERIES_PER_TRAINING_TARGET = 3
"""In training, one target may be paired with up to this many neighbouring query items."""
_POPULARITY_SMOOTHING = 10
"""Events added to a target's count before it is weighted, so that the rarest items do not dominate."""
_PARTIAL_BASKET_FRACTION = 1 / 3
_PARTIAL_BASKET_STOP_PROBABILITY = 0.4
"""The parameter of the geometric distribution of a partial basket's size, whose mean is 2.5 items."""


@dataclass(frozen=True)
class SamplingSpec:
    """Which cases to sample.

    Attributes:
        period_starts: [session_count]. The position of each session's first event in the period.
        period_stops: [session_count]. The position after its last event in the period.
        max_cases: The sample size.
        rng: The source of all randomness.
        target_type_mask: [event_type_count]. The event types that may be targets, or None for all.
        exclude_seen: Whether to drop the cases whose query contains the target.
        for_training: Whether to sample more cases, and more varied ones, for fitting a ranker.
        is_dense: Whether a basket gives up to TRAINING_CASES_PER_BASKET ordinary evaluation cases, which
            narrows confidence intervals.
    """

    period_starts: IntArray
    period_stops: IntArray
    max_cases: int
    rng: np.random.Generator
    target_type_mask: BoolArray | None = None
    exclude_seen: bool = False
    for_training: bool = False
    is_dense: bool = False

    def sample_indices(self, population_size: int, max_count: int | None = None) -> IntArray:
        """Return distinct indices in random order, so that any prefix is a uniform sample too.

        Args:
            population_size: Indices are less than this.
            max_count: The sample size, by default max_cases.
        """
        sample_size = min(population_size, max_count or self.max_cases)
        return self.rng.choice(population_size, sample_size, replace=False)

    def is_target_event(self, corpus: Corpus, positions: IntArray) -> BoolArray:
        """Return whether the event at each of these positions in corpus has a type that may be a target."""
        if self.target_type_mask is None or corpus.kinds is None:
            return np.ones(len(positions), bool)
        return self.target_type_mask[corpus.kinds[positions]]


@dataclass(frozen=True)
class Cases:
    """Queries with their targets. Items are indices into a corpus's vocabulary, or into a model's.

    Attributes:
        queries: One for each case, unless shared_query_indices is set.
        targets: [case_count]. The item to predict.
        target_positions: [case_count]. The position of the target's event in the corpus.
        session_indices: [case_count]. The target's session. Cases of one session are correlated.
        is_repeat: [case_count]. Whether the query contains the target.
        weights: [case_count]. The case's weight in metrics and losses.
        shared_query_indices: [case_count], non-decreasing. Each case's query, if cases share queries.
    """

    queries: Queries
    targets: IntArray
    target_positions: IntArray
    session_indices: IntArray
    is_repeat: BoolArray
    weights: FloatArray
    shared_query_indices: IntArray | None = None

    @property
    def query_indices(self) -> IntArray:
        """[case_count]. The index of each case's query."""
        return np.arange(len(self)) if self.shared_query_indices is None else self.shared_query_indices

    @property
    def target_counts(self) -> IntArray:
        """[case_count]. The number of targets of each case's query."""
        return np.bincount(self.query_indices)[self.query_indices]

    @classmethod
    def from_events(
        cls, corpus: Corpus, queries: Queries, target_positions: IntArray, session_indices: IntArray
    ) -> Cases:
        """Return one case of weight 1 for each query. The other arguments are as the attributes."""
        targets = corpus.tokens[target_positions]
        items = queries.items
        is_repeat = items.filter_values(items.values == targets[items.row_indices]).lengths > 0
        return cls(queries, targets, target_positions, session_indices, is_repeat, np.ones(len(targets)))

    def __len__(self) -> int:
        return len(self.targets)

    def take_cases(self, case_indices: IntArray) -> Cases:
        """Return the cases with these indices, and only their queries."""
        query_indices, shared_query_indices = case_indices, None
        if self.shared_query_indices is not None:
            query_indices, shared_query_indices = np.unique_inverse(self.shared_query_indices[case_indices])
        return Cases(
            queries=self.queries.take_queries(query_indices),
            targets=self.targets[case_indices],
            target_positions=self.target_positions[case_indices],
            session_indices=self.session_indices[case_indices],
            is_repeat=self.is_repeat[case_indices],
            weights=self.weights[case_indices],
            shared_query_indices=shared_query_indices,
        )

    def filter_cases(self, mask: BoolArray) -> Cases:
        """Return the cases where mask is true."""
        return self.take_cases(np.flatnonzero(mask))

    def take_first_queries(self, query_count: int) -> Cases:
        """Return the cases of the first query_count queries."""
        return self.filter_cases(self.query_indices < query_count)

    def with_uniform_query_weights(self) -> Cases:
        """Return the cases, weighted so that each query's targets have a total weight of 1."""
        return replace(self, weights=1 / self.target_counts)

    def remap_items(self, new_indices: IntArray) -> Cases:
        """Return the cases with each item i replaced by new_indices[i].

        An item that maps to -1 is dropped from queries. As a target it stays -1, which no list contains.
        """
        return replace(self, queries=self.queries.remap_items(new_indices), targets=new_indices[self.targets])


def build_queries(corpus: Corpus, positions: RaggedArray) -> Queries:
    """Return one query, with times and event types, for each row of positions of events in corpus."""
    events = positions.values
    return Queries(
        items=RaggedArray(corpus.tokens[events], positions.offsets),
        times=None if corpus.times is None else corpus.times[events].astype(np.int64),
        event_type_codes=None if corpus.kinds is None else corpus.kinds[events].astype(np.int64),
    )


def list_events_by_item(corpus: Corpus, starts: IntArray, stops: IntArray) -> RaggedArray:
    """Return the positions in each range of corpus, sorted by item.

    A sample of them does not depend on the order of a basket's rows, which is no behaviour.
    """
    events = RaggedArray.from_ranges(starts, stops)
    order = np.argsort(events.row_indices << 32 | corpus.tokens[events.values], kind="stable")
    return RaggedArray(events.values[order], events.offsets)


def sample_sequence_cases(corpus: Corpus, spec: SamplingSpec) -> Cases:
    """Return next-item cases from corpus, as spec requests.

    Any event in the period but a session's first may be a target. Its query is the session's earlier events,
    including those before the period.
    """
    max_count = spec.max_cases * _SEEN_OVERSAMPLING if spec.exclude_seen else spec.max_cases
    target_positions, session_indices = _sample_targets(corpus, spec, max_count, min_predecessors=1)
    query_starts = np.maximum(corpus.offsets[session_indices], target_positions - MAX_QUERY_LENGTH)
    queries = build_queries(corpus, RaggedArray.from_ranges(query_starts, target_positions))
    cases = Cases.from_events(corpus, queries, target_positions, session_indices)
    if spec.exclude_seen:
        return cases.filter_cases(~cases.is_repeat).take_first_queries(spec.max_cases)
    return _subsample_repeats(cases, spec.rng) if spec.for_training else cases


def sample_basket_cases(corpus: Corpus, spec: SamplingSpec) -> Cases:
    """Return basket completion cases from corpus, as spec requests.

    The target is one item of a basket that started in the period, and the query is its other items. In
    training, a large basket hides several targets from one query, so that fewer queries are ranked.
    """
    baskets, session_indices = _sample_baskets(corpus, spec)
    basket_starts, basket_sizes = baskets.offsets[:-1], baskets.lengths
    is_dense = spec.for_training or spec.is_dense
    max_per_basket = TRAINING_CASES_PER_BASKET if is_dense else EVALUATION_CASES_PER_BASKET
    case_counts = np.minimum(basket_sizes, max_per_basket)

    # Slots are indices into baskets.values. The targets of one query are consecutive.
    target_slots = expand_ranges(basket_starts, basket_starts + np.where(basket_sizes > 1, case_counts, 0))
    target_slots = target_slots[spec.is_target_event(corpus, baskets.values[target_slots])]
    max_targets = MAX_TRAINING_TARGETS_PER_QUERY if spec.for_training else 1
    targets_per_query = np.clip(basket_sizes // _BASKET_ITEMS_PER_TARGET, 1, max_targets)
    slot_baskets = baskets.row_indices[target_slots]
    starts_query = (target_slots - basket_starts[slot_baskets]) % targets_per_query[slot_baskets] == 0
    targets = RaggedArray(target_slots, np.append(np.flatnonzero(starts_query), len(target_slots)))
    targets = targets.take_rows(spec.sample_indices(len(targets)))
    targets = targets.take_rows(np.flatnonzero(targets.offsets[1:] <= spec.max_cases))

    query_baskets = baskets.row_indices[targets.last_values]
    query_starts = basket_starts[query_baskets]
    query_stops = query_starts + np.minimum(basket_sizes[query_baskets], MAX_QUERY_LENGTH + 1)
    query_slots = RaggedArray.from_ranges(query_starts, query_stops)
    first_targets, last_targets = targets.values[targets.offsets[:-1]], targets.last_values
    slots, slot_queries = query_slots.values, query_slots.row_indices
    is_target = (slots >= first_targets[slot_queries]) & (slots <= last_targets[slot_queries])
    query_slots = query_slots.filter_values(~is_target)
    if spec.for_training:
        query_slots = _sample_partial_baskets(query_slots, spec.rng)

    target_positions, case_baskets = baskets.values[targets.values], query_baskets[targets.row_indices]
    # A large basket has the same total weight as in evaluation, however many cases it gives.
    basket_weights = np.minimum(1, EVALUATION_CASES_PER_BASKET / case_counts)
    return Cases(
        queries=Queries(RaggedArray(corpus.tokens[baskets.values[query_slots.values]], query_slots.offsets)),
        targets=corpus.tokens[target_positions],
        target_positions=target_positions,
        session_indices=session_indices[case_baskets],
        is_repeat=np.zeros(len(target_positions), bool),
        weights=basket_weights[case_baskets],
        shared_query_indices=targets.row_indices if spec.for_training else None,
    )


def sample_neighbour_cases(corpus: Corpus, spec: SamplingSpec, ordered: bool) -> Cases:
    """Return cases whose query is one item and whose target is a different item of the same session.

    A frequent target has a lower weight, so that listing popular items does not score well.

    Args:
        corpus: The sessions.
        spec: Which cases to sample.
        ordered: Whether sessions have an order, in which case the two are within NEIGHBOUR_RADIUS events.
    """
    if ordered:
        copies = _QUERIES_PER_TRAINING_TARGET if spec.for_training else 1
        target_positions, session_indices = _sample_targets(corpus, spec, spec.max_cases, 0, copies)
        window_starts = np.maximum(spec.period_starts[session_indices], target_positions - NEIGHBOUR_RADIUS)
        window_stops = np.minimum(spec.period_stops[session_indices], target_positions + NEIGHBOUR_RADIUS + 1)
        # Draw among the window's other positions, and then step over the target's.
        positions = window_starts + spec.rng.integers(np.maximum(window_stops - window_starts - 1, 1))
        positions = np.minimum(positions + (positions >= target_positions), window_stops - 1)
        queries = Queries(RaggedArray.from_singletons(corpus.tokens[positions]))
        cases = Cases.from_events(corpus, queries, target_positions, session_indices)
    else:
        cases = sample_basket_cases(corpus, spec)
        other_items = cases.queries.items.take_rows(cases.query_indices)
        query_items = other_items.values[other_items.offsets[:-1] + spec.rng.integers(other_items.lengths)]
        queries = Queries(RaggedArray.from_singletons(query_items))
        cases = replace(cases, queries=queries, shared_query_indices=None)
    target_event_counts = corpus.count_items_before(spec.period_stops)[cases.targets]
    weights = cases.weights / np.sqrt(target_event_counts + _POPULARITY_SMOOTHING)
    return replace(cases, weights=weights).filter_cases(~cases.is_repeat)


def _subsample_repeats(cases: Cases, rng: np.random.Generator) -> Cases:
    """Return the cases with a sample of the repeats, which are reweighted to stand for all of them."""
    repeat_count = int(cases.is_repeat.sum())
    sample_size = max(_REPEATS_PER_NEW_TARGET * (len(cases) - repeat_count), _MIN_SAMPLED_REPEATS)
    if repeat_count <= sample_size:
        return cases
    probabilities = np.where(cases.is_repeat, sample_size / repeat_count, 1)
    weighted_cases = replace(cases, weights=cases.weights / probabilities)
    return weighted_cases.filter_cases(rng.random(len(cases)) < probabilities)


def _sample_targets(
    corpus: Corpus, spec: SamplingSpec, max_count: int, min_predecessors: int, copies: int = 1
) -> tuple[IntArray, IntArray]:
    """Return the positions and session indices of a sample of the period's target events.

    Args:
        corpus: The sessions. Those with a single event are skipped.
        spec: The period, target types and generator.
        max_count: The sample size.
        min_predecessors: The number of events that must precede a target in its session.
        copies: The number of times that one event may be sampled.
    """
    session_starts = corpus.offsets[:-1]
    is_eligible = (spec.period_stops > spec.period_starts) & (spec.period_stops > session_starts + 1)
    session_indices = np.flatnonzero(is_eligible)
    starts = np.maximum(
        spec.period_starts[session_indices], session_starts[session_indices] + min_predecessors
    )
    positions = RaggedArray.from_ranges(starts, spec.period_stops[session_indices])
    positions = positions.filter_values(spec.is_target_event(corpus, positions.values))
    event_count = len(positions.values)
    sample = spec.sample_indices(event_count * copies, max_count) % max(event_count, 1)
    row_indices = np.searchsorted(positions.offsets, sample, "right") - 1
    return positions.values[sample], session_indices[row_indices]


def _sample_baskets(corpus: Corpus, spec: SamplingSpec) -> tuple[RaggedArray, IntArray]:
    """Return a sample of the baskets that started in the period, and their session indices.

    Each row has the position of one event for each distinct item: target events first, then in random order.
    """
    starts, stops = spec.period_starts, spec.period_stops
    session_indices = np.flatnonzero((starts == corpus.offsets[:-1]) & (stops > starts + 1))
    session_indices = session_indices[spec.sample_indices(len(session_indices))]
    preceding_event_counts = compute_offsets(stops[session_indices] - starts[session_indices])[:-1]
    session_indices = session_indices[preceding_event_counts < _MAX_SAMPLED_BASKET_EVENTS]
    events = RaggedArray.from_ranges(starts[session_indices], stops[session_indices])
    positions, basket_indices = events.values, events.row_indices

    # An item that has both target and other events is represented by a target event.
    targets_first = np.argsort(~spec.is_target_event(corpus, positions), kind="stable")
    pair_keys = basket_indices << 32 | corpus.tokens[positions]
    _, first_occurrences = np.unique(pair_keys[targets_first], return_index=True)
    retained = targets_first[first_occurrences]
    positions, basket_indices = positions[retained], basket_indices[retained]

    random_keys = spec.rng.random(len(positions))
    order = np.lexsort((random_keys, ~spec.is_target_event(corpus, positions), basket_indices))
    basket_sizes = np.bincount(basket_indices, minlength=len(session_indices))
    return RaggedArray(positions[order], compute_offsets(basket_sizes)), session_indices


def _sample_partial_baskets(baskets: RaggedArray, rng: np.random.Generator) -> RaggedArray:
    """Reduce a fraction of baskets to a few items, because callers also query while a basket is filling."""
    is_partial = rng.random(len(baskets)) < _PARTIAL_BASKET_FRACTION
    partial_sizes = rng.geometric(_PARTIAL_BASKET_STOP_PROBABILITY, len(baskets))
    retained_counts = np.where(is_partial, partial_sizes, baskets.lengths)
    rotations = rng.integers(np.maximum(baskets.lengths, 1))
    row_indices = baskets.row_indices
    ranks = np.arange(len(baskets.values)) - baskets.offsets[row_indices]
    rotated_ranks = (ranks + rotations[row_indices]) % baskets.lengths[row_indices]
    return baskets.filter_values(rotated_ranks < retained_counts[row_indices])

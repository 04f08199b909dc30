"""The `together` task."""

from dataclasses import replace

from trailvec.tasks.base import Task
lazy from trailvec.data.cases import Cases, SamplingSpec, sample_basket_cases
lazy from trailvec.data.corpus import Corpus

POPULARITY_DISCOUNT_EXPONENT = 0.2
"""Without this discount, a basket of one or two items gets the most popular items, which users know."""
POPULARITY_SMOOTHING_COUNT = 10
"""Added to a target's event count, which limits the weight of rare targets."""


class TogetherTask(Task):
    """Find the items that share a basket, regardless of the order within it."""

    name = "together"
    query_type = "basket"
    pair_type = "basket"
    extra_learners = ("ease",)
    baselines = (*Task.baselines, "ease")
    target_pairs_per_item = 750
    min_epochs = 6
    # With a larger radius, large baskets dominate and validation hit rates are no better.
    defaults = Task.defaults | {"radius": 4, "learning_rate": 0.05, "exclude_seen": True}

    def sample_cases(self, corpus: Corpus, spec: SamplingSpec) -> Cases:
        """Return basket cases. For training, a case weighs less the more popular its target is."""
        cases = sample_basket_cases(corpus, spec)
        if not spec.for_training:
            return cases
        target_counts = corpus.count_items_before(spec.period_starts)[cases.targets]
        discounts = (target_counts + POPULARITY_SMOOTHING_COUNT) ** POPULARITY_DISCOUNT_EXPONENT
        return replace(cases, weights=cases.weights / discounts)

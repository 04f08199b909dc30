"""The data of the report's charts, which templates/charts.js passes to Plotly."""

import math
from typing import TypedDict

import numpy as np

from trailvec.data.ragged import IntArray
from trailvec.evaluation.metrics import HIT_RATE
from trailvec.model import Model
from trailvec.model.metadata import EvaluationReport, ModelMetadata
from trailvec.report.summaries import get_display_name

MAX_CHART_POINTS = 200
_MIN_PLOTTED_FRACTION = 1e-12
"""The chart's axis is logarithmic, so it cannot show 0."""


class NoiseSeries(TypedDict):
    """For a sample of popularity ranks, from 1: the item's fraction of events and of negative samples."""

    ranks: list[int]
    events: list[float]
    noise: list[float]


class ChartData(TypedDict):
    """The JSON object that charts.js reads."""

    hitRates: list[tuple[str, float]]
    loss: list[float]
    untrainedLoss: float | None
    noise: NoiseSeries | None


def build_chart_data(model: Model, report: EvaluationReport) -> ChartData:
    """Return the hit rate of each ranker in report, and the loss curve and noise distribution of model."""
    exponent = model.metadata.noise_exponent
    return ChartData(
        hitRates=[(get_display_name(name), metrics[HIT_RATE]) for name, metrics in report.rankers.items()],
        loss=model.metadata.loss,
        untrainedLoss=compute_untrained_loss(model.metadata),
        noise=None if exponent is None else build_noise_series(model.counts, exponent),
    )


def compute_untrained_loss(metadata: ModelMetadata) -> float | None:
    """Return the loss of a pair before training, log 2 for each comparison, or None unless it is SGNS's."""
    sampling = metadata.sampling
    return math.log(2) * (sampling.negatives + 1) if sampling.objective == "sgns" else None


def build_noise_series(counts: IntArray, exponent: float) -> NoiseSeries:
    """Return the event and noise distributions at geometrically spaced ranks.

    Args:
        counts: [item_count]. Each item's number of events, in descending order.
        exponent: Noise is proportional to counts to this power.
    """
    ranks = np.unique(np.geomspace(1, len(counts), MAX_CHART_POINTS).round().astype(int))
    log_counts = np.log(np.maximum(counts, 1))

    def compute_fractions(power: float) -> list[float]:
        # Scaling the largest weight to 1 avoids overflow at any exponent.
        reference = log_counts.max() if power > 0 else log_counts.min()
        weights = np.exp(power * (log_counts - reference))
        fractions = weights[ranks - 1] / weights.sum()
        plotted_fractions: list[float] = np.maximum(fractions, _MIN_PLOTTED_FRACTION).tolist()
        return plotted_fractions

    return NoiseSeries(ranks=ranks.tolist(), events=compute_fractions(1.0), noise=compute_fractions(exponent))

"""The inputs of a report that the model's own metadata does not hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from trailvec.experiments.results import ExperimentResult
from trailvec.model import Model
from trailvec.model.metadata import EvaluationReport, ModelMetadata


@dataclass(frozen=True)
class RegistryStatus:
    """A version's state in the registry.

    Attributes:
        as_of: When the registry was read.
        champion: The champion's version number, if there is one.
        status: The gate's decision on the version, such as "promoted".
        decision: The latest sentence recorded on the version, by the gate or after a manual change.
        previous: The metadata of the champion that the gate compared the version with.
        experiments: The latest result of each experiment that the version took part in, by name.
    """

    as_of: datetime
    champion: int | None
    status: str | None
    decision: str | None
    previous: ModelMetadata | None
    experiments: Mapping[str, ExperimentResult] = field(default_factory=dict)


@dataclass(frozen=True)
class ComparisonContext:
    """A second model, and the evaluation of both models on the same cases.

    Attributes:
        names: The keys in report.rankers of the page's own model and of the other.
        other: The second model.
        report: Their evaluation.
        basis: A description of the cases.
        is_external: Whether the page's own model was read from an external file.
    """

    names: tuple[str, str]
    other: Model
    report: EvaluationReport
    basis: str
    is_external: bool

"""An experiment's stored definition, and the assignment of users to its variants."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

type VariantName = Literal["control", "treatment"]

VARIANT_NAMES: tuple[VariantName, VariantName] = ("control", "treatment")
EXPERIMENT_TAG_PREFIX = "experiment."
"""Followed by an experiment's name. The registered model's tag holds its `Experiment`, and a version's tag
holds its latest `ExperimentResult`."""
DEFAULT_TRAFFIC = 0.5
_HASH_BYTES = 8


class Variant(BaseModel, frozen=True):
    """What one group of users is served.

    Attributes:
        source: "version" for a version's lists, "trending" for its best sellers, or "file" for an external
            model, which is stored with the experiment's run under the variant's name.
        version: The version's number, or None for a file.
        label: Names the variant in messages, such as "version 7".
    """

    source: Literal["version", "trending", "file"]
    version: int | None
    label: str


class Experiment(BaseModel, frozen=True):
    """A split of users between two variants.

    Attributes:
        name: Unique among the model's experiments.
        variants: The control and the treatment.
        traffic: The fraction of users who get the treatment.
        salt: Random text that makes the assignment independent of other experiments'.
        run_id: The MLflow run that started it.
        started: When it started.
        stopped: When it stopped, or None while it runs.
    """

    name: str
    variants: dict[VariantName, Variant]
    traffic: float
    salt: str
    run_id: str
    started: datetime
    stopped: datetime | None = None

    def assign_variant(self, user_id: str) -> VariantName:
        """Return the variant of user_id, which is the same in every process."""
        digest = hashlib.blake2b(f"{self.salt}:{user_id}".encode(), digest_size=_HASH_BYTES).digest()
        return "treatment" if int.from_bytes(digest) < self.traffic * 256**_HASH_BYTES else "control"

    def list_version_numbers(self) -> list[int]:
        """Return the distinct versions that the variants use, in ascending order."""
        return sorted({variant.version for variant in self.variants.values() if variant.version})


def parse_experiments(model_tags: Mapping[str, str]) -> list[Experiment]:
    """Return the experiments in a registered model's tags, oldest first."""
    experiments = [
        Experiment.model_validate_json(text)
        for key, text in model_tags.items()
        if key.startswith(EXPERIMENT_TAG_PREFIX)
    ]
    return sorted(experiments, key=lambda experiment: experiment.started)


def find_running_experiment(model_tags: Mapping[str, str]) -> Experiment | None:
    """Return the experiment in a registered model's tags that has not stopped, or None."""
    return next((experiment for experiment in parse_experiments(model_tags) if not experiment.stopped), None)

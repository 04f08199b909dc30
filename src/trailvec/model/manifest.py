"""The schema of manifest.json in the current format, and the migration from format 1."""

from typing import Any

from trailvec.model.metadata import EvaluationReport, ModelMetadata
from trailvec.ranking.config import BaseScorerConfig, RankerConfig, RankerSet
from trailvec.ranking.eligibility import EligibilityRules
from trailvec.ranking.search.approximate import IndexConfig

FORMAT_VERSION = 3
"""Format 3 only adds optional keys, arrays and ranker features to format 2, which thus needs no migration."""

# Values that were constants in the code that wrote format 1.
_FORMAT_1_CANDIDATE_LIMIT = 2**30
"""In effect no limit: format 1 scored every seen or co-visited item."""
_FORMAT_1_REPEAT_WEIGHT = 0.1
"""The co-visitation baseline's weight of a seen item, if the evaluation did not record one."""
_FORMAT_1_COVISITATION_DECAY = 0.75
"""That baseline's decay per event, for ordered sessions."""
_FORMAT_1_COVISITATION_POPULARITY = 1e-6
"""That baseline's popularity weight, which only breaks ties."""


class Manifest(ModelMetadata):
    """The metadata, with the values that saving derives from the model itself.

    Attributes:
        format_version: The format in which the model was written.
        shape: The shape of each vector table, (learned_count, dim).
        tied: Whether the input and context tables are one array.
        rankers: `Model.rankers`, without the trees, which have their own files.
        unknown: `Model.unknown`.
        exclude_seen: `Model.exclude_seen`.
        event_types: `Model.event_types`.
        indexes: The configuration of each approximate index.
        rules: `Model.rules`, without the denied ids, which have their own file.
        libraries: The versions of Python and the libraries that wrote the model.
        checksums: The checksum of each other file, by file name.
    """

    format_version: int
    shape: tuple[int, int]
    tied: bool
    rankers: dict[str, RankerSet]
    unknown: str
    exclude_seen: bool
    event_types: tuple[str, ...]
    indexes: dict[str, IndexConfig]
    rules: EligibilityRules = EligibilityRules()
    libraries: dict[str, str] = {}
    checksums: dict[str, str] = {}

    def to_metadata(self) -> ModelMetadata:
        """Return the metadata without the fields that this class adds."""
        manifest_only_fields = Manifest.model_fields.keys() - ModelMetadata.model_fields.keys()
        return ModelMetadata.model_validate(self.model_dump(exclude_unset=True, exclude=manifest_only_fields))


def parse_manifest(values: dict[str, Any]) -> Manifest:
    """Return the validated manifest.

    Args:
        values: The decoded manifest.json of any format up to FORMAT_VERSION.
    """
    if values["format_version"] == 1:
        values = _migrate_format_1(values)
    return Manifest.model_validate(values)


def _migrate_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """Return a format-1 manifest with the keys of format 2. Its `scoring` becomes `rankers`."""
    rankers = _build_format_1_rankers(values)
    indexes = {
        list_type: config | rankers[list_type].deployed.base.model_dump(include={"score", "popularity"})
        for list_type, config in values["indexes"].items()
    }
    migrated = {key: value for key, value in values.items() if key != "scoring"}
    migrated |= {"rankers": rankers, "indexes": indexes, "exclude_seen": False, "event_types": ()}
    evaluation = values.get("evaluation")
    if evaluation and "evaluated" not in evaluation:
        # A holdout model recorded only the starts of its validation and test periods.
        skipped_report = EvaluationReport.from_skip_reason("its run holds the verdict")
        migrated["evaluation"] = skipped_report.to_json() | evaluation
    elif evaluation and evaluation["evaluated"]:
        migrated["evaluation"] = {"best_baseline": _find_best_baseline(evaluation)} | evaluation
    return migrated


def _build_format_1_rankers(values: dict[str, Any]) -> dict[str, RankerSet]:
    """Return the rankers that reproduce a format-1 model's scores and baselines."""
    scoring = values["scoring"]
    baselines = {"popularity": _build_linear_ranker("popularity", None, decay=1, popularity=1, weights={})}
    if "covisits_shares.npy" in values["checksums"]:
        evaluation = values.get("evaluation") or {}
        repeat_weight = evaluation.get("baseline_repeat_weight", _FORMAT_1_REPEAT_WEIGHT)
        is_basket = scoring["alone"]["decay"] == 1
        baselines["covisitation"] = _build_linear_ranker(
            "covisitation",
            None,
            decay=1 if is_basket else _FORMAT_1_COVISITATION_DECAY,
            popularity=_FORMAT_1_COVISITATION_POPULARITY,
            weights={"covisit": 1, "seen_recently": repeat_weight},
        )
    similar_ranker = _build_linear_ranker("vectors", scoring["similar"], decay=0, popularity=0, weights={})
    return {
        "similar": RankerSet(deployed=similar_ranker, vectors=similar_ranker),
        "recommend": RankerSet(
            deployed=_build_linear_ranker("linear", scoring["recommend"], **scoring["blended"]),
            vectors=_build_linear_ranker("vectors", scoring["recommend"], **scoring["alone"]),
            baselines=baselines,
        ),
    }


def _build_linear_ranker(
    name: str, score: str | None, *, decay: float, popularity: float, weights: dict[str, float]
) -> RankerConfig:
    """Return the ranker for a format-1 blend: a weighted sum over every seen or co-visited item."""
    base = BaseScorerConfig(score=score, decay=decay, popularity=popularity)
    if not weights:
        return RankerConfig(name=name, base=base)
    sources = {"seen": _FORMAT_1_CANDIDATE_LIMIT, "covisited": _FORMAT_1_CANDIDATE_LIMIT}
    return RankerConfig(name=name, base=base, sources=sources, weights={"base": 1.0} | weights)


def _find_best_baseline(evaluation: dict[str, Any]) -> str:
    """Return the baseline with the smallest difference. Format 1 names it only in the verdict's text."""
    differences = evaluation["differences"]
    baseline_names = [name for name in ("covisitation", "popularity") if name in differences]
    return min(baseline_names, key=lambda name: differences[name]["difference"])

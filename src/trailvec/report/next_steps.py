"""The action, with its command, that ends a report."""

import shlex
from typing import NamedTuple

from trailvec.model.metadata import ModelMetadata
from trailvec.report.context import ComparisonContext, RegistryStatus
from trailvec.report.summaries import summarize_comparison, summarize_quality
from trailvec.settings import Settings


class NextStep(NamedTuple):
    """A recommendation in sentences, and the arguments of the `trailvec` command that carries it out."""

    advice: str
    arguments: tuple[object, ...]

    def format_command(self, metadata: ModelMetadata) -> str:
        """Return the command line for the model that `metadata` describes, quoted for a shell."""
        default_name = Settings.model_fields["name"].default
        name = metadata.settings.get("name", default_name)
        name_flag = () if name == default_name else ("--name", name)
        return shlex.join(map(str, ("trailvec", *self.arguments, *name_flag)))


def choose_next_step(
    metadata: ModelMetadata, registry_status: RegistryStatus | None, comparison: ComparisonContext | None
) -> NextStep:
    """Return what the reader of a report should do.

    Args:
        metadata: The metadata of the page's model.
        registry_status: Its state in the registry, or None if the registry was not read.
        comparison: The model that it is compared with, on a comparison page.
    """
    champion = registry_status.champion if registry_status else None
    if comparison:
        return _choose_after_comparison(metadata, comparison, champion)
    version = metadata.model_version
    if version is None:
        return NextStep("To register a version that can be served, train on the log.", ("train", "LOG"))
    if registry_status is None:
        return NextStep("See which version is the champion now.", ("versions",))
    if version == champion:
        if summarize_quality(metadata.report).tone == "bad":
            return NextStep("A baseline ranked better, so search for better settings.", ("tune", "LOG"))
        return NextStep("Serve its lists over HTTP.", ("serve",))
    if registry_status.status == "rejected" and metadata.gate.rejected_days:
        advice = "Repair the rejected days in the log, and train again. If their data is valid, accept them."
        return NextStep(advice, ("accept", *metadata.gate.rejected_days))
    if registry_status.status == "rejected":
        advice = "Fix the cause named above, and train again. If it is intended, promote this version."
        return NextStep(advice, ("promote", version))
    if registry_status.status == "held" or champion is None:
        return NextStep("To use this version, promote it.", ("promote", version))
    return NextStep("Compare it with the champion on the same cases.", ("compare", version, champion))


def _choose_after_comparison(
    metadata: ModelMetadata, comparison: ComparisonContext, champion: int | None
) -> NextStep:
    versions = metadata.model_version, comparison.other.metadata.model_version
    tone = summarize_comparison(comparison.report, comparison.names).tone
    winner_index = 1 if tone == "bad" else 0
    winner, loser = versions[winner_index], versions[1 - winner_index]
    winner_name = comparison.names[winner_index]
    if tone != "neutral":
        if winner is None:
            return NextStep(f"Keep {winner_name} for now, and search for better settings.", ("tune", "LOG"))
        if loser is not None and winner == champion:
            return NextStep(f"Keep {winner_name}, and check that it is still the champion.", ("versions",))
        if loser is not None:
            return NextStep(f"Make {winner_name} the champion.", ("promote", winner))
    # An external model's name is its file's, which `experiment start` takes as a variant.
    variants = [version or name for version, name in zip(versions, comparison.names, strict=True)]
    is_first_in_use = versions[1] is not None and versions[0] in (None, champion)
    control, treatment = variants if is_first_in_use else variants[::-1]
    return NextStep(
        "Measure the difference on live traffic, with an A/B test.",
        ("experiment", "start", "ab-test", "--control", control, "--treatment", treatment),
    )

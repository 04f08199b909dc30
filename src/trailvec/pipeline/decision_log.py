"""Format the sentence, recorded on a version, that says why it is or is not the champion."""

from trailvec.evaluation.metrics import HIT_RATE
from trailvec.registry.versions import RegisteredVersion

_OUTCOME_TEMPLATES = {
    "promoted": "Promoted over {}",
    "rejected": "Rejected in favour of {}",
    "superseded": "Not promoted, since {} superseded it",
    "held": "Not promoted, since {} is pinned",
    "challenger": "Registered as a challenger to {}",
}


def format_gate_decision(status: str, version: RegisteredVersion, reference: RegisteredVersion | None) -> str:
    """Return the text that records a run's outcome, both hit rates and the gate's summary.

    Args:
        status: The version's final status, such as "promoted".
        version: The new version.
        reference: The champion that it replaced or did not replace, if any.
    """
    if reference:
        outcome = _OUTCOME_TEMPLATES[status].format(f"version {reference.number}")
    else:
        outcome = status.capitalize()
    gate_summary = version.tags.get("grounds", "")
    return f"{outcome}, with {_format_hit_rates(version, reference)}. {gate_summary}".strip()


def format_manual_decision(
    action: str, version: RegisteredVersion, reference: RegisteredVersion | None
) -> str:
    """Return the text that records a manual change of the champion, and the gate's original verdict.

    Args:
        action: The opening clause, which names the reference version if there is one.
        version: The version that the action applies to.
        reference: The other version that is involved, if any.
    """
    tolerance = version.tags.get("gate_tolerance")
    threshold = f", at a tolerance of {float(tolerance):.0%}" if tolerance else ""
    status = version.tags.get("gate", "none")
    hit_rates = _format_hit_rates(version, reference)
    return f"{action}, with {hit_rates}. The gate's verdict was: {status}{threshold}."


def _format_hit_rates(version: RegisteredVersion, reference: RegisteredVersion | None) -> str:
    text = f"HR@20 {_format_hit_rate(version)}"
    if reference:
        text += (
            f" against version {reference.number}'s {_format_hit_rate(reference)}, each on its own test cases"
        )
    return text


def _format_hit_rate(version: RegisteredVersion) -> str:
    return f"{float(version.tags[HIT_RATE]):.1%}" if HIT_RATE in version.tags else "unrecorded"

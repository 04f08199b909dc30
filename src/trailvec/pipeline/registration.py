"""The idempotent steps of registering a version, each of which may be interrupted and repeated.

A version that passed the gate is tagged `passed`. It becomes `promoted` only after the alias has moved.
"""

import hashlib
import json

from trailvec.pipeline.cache import hash_source_code
from trailvec.pipeline.context import RunContext
from trailvec.pipeline.decision_log import format_gate_decision
from trailvec.registry import CHALLENGER_ALIAS, CHAMPION_ALIAS
from trailvec.registry.version_storage import link_version
from trailvec.registry.versions import PASSED_STATUS, REFERENCE_TAG, ModelRegistry, RegisteredVersion
from trailvec.settings.run import DELIVERY_SETTINGS, STATE_SETTINGS
from trailvec.utils.redaction import redact_settings

IDEMPOTENCY_KEY_TAG = "request"
FINISHED_BY_TAG = "finished_by"
"""The tag of an interrupted MLflow run that names the run which completed its registration."""
BLOCKED_PROMOTION_NOTES = {
    "held": "The champion is pinned, so it stays. `trailvec unpin` lets later runs replace it.",
    "superseded": "The champion was changed during this run, so it stays.",
}
_OPERATIONAL_SETTINGS = (
    "threads",
    "memory_limit",
    "store",
    "keep_versions",
    "import_histories",
    *DELIVERY_SETTINGS,
    *STATE_SETTINGS,
)
"""These do not affect the version, so a retry may change them."""


def compute_idempotency_key(context: RunContext, snapshot_digest: str) -> str:
    """Return a key that is equal for every attempt at the same run.

    A scheduled run is identified by its settings, which include the cutoff. Any other run is also
    identified by the source code and the content of its inputs.

    Args:
        context: The run's context.
        snapshot_digest: The hash of the run's sessions.
    """
    values = redact_settings(context.settings)
    settings = {name: value for name, value in values.items() if name not in _OPERATIONAL_SETTINGS}
    content_hashes = []
    if not context.resources.is_scheduled:
        content_hashes = [hash_source_code(), snapshot_digest, context.catalog_inputs.digest()]
    return hashlib.sha256(json.dumps([settings, content_hashes]).encode()).hexdigest()[:16]


def find_previous_attempt(context: RunContext, idempotency_key: str) -> RegisteredVersion | None:
    """Return the version that an earlier attempt at this run has registered, or None.

    A scheduled run registers its cutoff only once. Any other run resumes only the newest version, and only
    if its registration was interrupted and no other version has become the champion since.

    Args:
        context: The run's context.
        idempotency_key: The result of `compute_idempotency_key`.
    """
    registry, is_scheduled = context.registry, context.resources.is_scheduled
    versions = registry.list_versions()
    for version in versions if is_scheduled else versions[:1]:
        if version.tags.get(IDEMPOTENCY_KEY_TAG) == idempotency_key:
            return version if is_scheduled or _is_resumable(registry, version) else None
    return None


def find_promotion_blocker(registry: ModelRegistry, reference_number: int | None) -> str | None:
    """Return the status of a version that passed the gate but cannot be promoted, or None if it can be.

    Args:
        registry: The model's registry.
        reference_number: The champion that the gate compared the version with, if any.
    """
    if registry.get_aliases().get(CHAMPION_ALIAS) != reference_number:
        return "superseded"
    return "held" if reference_number and registry.is_pinned() else None


def finalize_registration(
    registry: ModelRegistry, version: RegisteredVersion, promote: bool = True
) -> RegisteredVersion:
    """Move the alias, record why, and return the version. Call it under the store's registry lock.

    Args:
        registry: The model's registry.
        version: A registered version with its `gate` tag.
        promote: If true, a version that passed becomes the champion. If false, it becomes the challenger.
    """
    version = link_version(registry, version)
    if not promote:
        registry.set_alias(CHALLENGER_ALIAS, version.number)
    status, reference_number = version.tags["gate"], _get_reference_number(version)
    if status == PASSED_STATUS:
        is_champion = registry.get_aliases().get(CHAMPION_ALIAS) == version.number
        blocked_status = None if is_champion else find_promotion_blocker(registry, reference_number)
        status = blocked_status or "promoted"
        if status == "promoted":
            registry.promote_version(version.number)
        registry.set_version_tag(version.number, "gate", status)
    if "decision" not in version.tags:
        is_gate_outcome = status in ("promoted", "rejected")
        reference = registry.get_version(reference_number) if is_gate_outcome else registry.get_champion()
        registry.record_decision(version.number, format_gate_decision(status, version, reference))
    return registry.get_version(version.number) or version


def _get_reference_number(version: RegisteredVersion) -> int | None:
    """Return the number of the champion that the gate compared `version` with, or None if there was none."""
    return int(version.tags[REFERENCE_TAG]) if REFERENCE_TAG in version.tags else None


def _is_resumable(registry: ModelRegistry, version: RegisteredVersion) -> bool:
    """Return whether the version's run is unfinished, and the champion is this version or its reference."""
    run = registry.find_run(version.run_id)
    if run is None or run.info.status == "FINISHED" or FINISHED_BY_TAG in run.data.tags:
        return False
    return registry.get_aliases().get(CHAMPION_ALIAS) in (version.number, _get_reference_number(version))

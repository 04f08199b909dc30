"""Commands that list, promote, publish and delete a model's versions."""

import sys
from argparse import Namespace
from datetime import date
from typing import Any

from trailvec.cli.exit_status import get_exit_status
from trailvec.cli.export import add_adopt_flag
from trailvec.cli.options import CommandParser, CommandResult, Subparsers, add_command, parse_flag_value
from trailvec.cli.tables import format_table
from trailvec.errors import SettingsError, StoreError
from trailvec.registry import CHAMPION_ALIAS, open_registry
from trailvec.settings import Settings
from trailvec.settings.run import DELIVERY_SETTINGS
from trailvec.utils.redaction import redact_urls
lazy from trailvec.experiments.definition import parse_experiments
lazy from trailvec.experiments.impressions import ImpressionStore
lazy from trailvec.pipeline import admin, publishing
lazy from trailvec.pipeline.admin import (
    VersionSummary,
    list_rejected_days,
    roll_back_champion,
    summarize_versions,
)
lazy from trailvec.registry.loading import resolve_registered_reference
lazy from trailvec.registry.locations import adopt_shared_artifacts
lazy from trailvec.registry.ui import serve_ui

_REGISTRY_SETTINGS = ("name", "store")
_PROMOTION_SETTINGS = (*_REGISTRY_SETTINGS, *DELIVERY_SETTINGS)
_COMPARED_METRICS = ("new_to_user.hit_rate_at_20", "hit_rate_at_20", "trial_ndcg_at_20", "preview_ndcg_at_20")
_PINNED_NOTE = "It is pinned: no run replaces it until `trailvec unpin`."
_RESTORED_IDS_NOTE = (
    "It was stored before {count:,} ids were denied, such as {example!r}, and can list them. To deny them "
    "again, run `trailvec refresh --denied FILE`, and then `trailvec promote latest`."
)
_UNDELETED_FILES_NOTE = (
    "These files remain, because their storage refused the deletion or another copy of this store may use "
    "them. If no copy does, repeat the command with --adopt, or remove them in their storage:"
)
_SHARED_VIEW_NOTE = (
    "Press “Override saved view” there once, so that your browser keeps the columns on reload."
)
_TAG_COLUMNS = ("task", "dim", "events", "items", "gate")
_MINUTE_TIMESTAMP_LENGTH = len("2026-01-31 18:00")


def add_commands(commands: Subparsers[CommandParser]) -> None:
    """Add the commands that operate on the registry to commands."""
    add_command(commands, "versions", handle_versions, _REGISTRY_SETTINGS)
    parser = add_command(commands, "promote", handle_promote, _PROMOTION_SETTINGS)
    parser.add_argument("model", metavar="VERSION")
    add_command(commands, "rollback", handle_rollback, _PROMOTION_SETTINGS)
    add_adopt_flag(add_command(commands, "publish", handle_publish, _PROMOTION_SETTINGS))
    add_command(commands, "pin", handle_pin, _REGISTRY_SETTINGS)
    add_command(commands, "unpin", handle_unpin, _REGISTRY_SETTINGS)
    parser = add_command(commands, "accept", handle_accept, _REGISTRY_SETTINGS)
    parser.add_argument("days", nargs="+", metavar="DAY")
    parser = add_command(
        commands, "prune", handle_prune, (*_REGISTRY_SETTINGS, "impressions", "impression_retention")
    )
    parser.add_argument(
        "--keep", type=int, default=10, help="The number of newest versions to keep. Default: 10."
    )
    parser.add_argument(
        "--purge",
        action="store_true",
        help="Keep only the champion, and delete caches, downloads and bad rows, as when erasing a user.",
    )
    parser.add_argument(
        "--adopt",
        action="store_true",
        help="Also delete the files under artifact_root from before the store was moved, copied or upgraded.",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="List the versions that would be deleted, and delete nothing."
    )
    parser = add_command(commands, "ui", handle_ui, _REGISTRY_SETTINGS)
    parser.add_argument("--port", type=int, help="The port to listen on. Default: 5000, if it is free.")


def handle_versions(arguments: Namespace, settings: Settings) -> CommandResult:
    """List a model's versions with their gate statuses, and the days that runs exclude."""
    with open_registry(settings) as registry:
        summaries = summarize_versions(registry)
        rejected_days = list_rejected_days(registry)
    header = ["version", "alias", "created (UTC)", "last event", *_TAG_COLUMNS, ""]
    lines = [format_table(header, map(_format_version_row, summaries))]
    for version, aliases, _ in summaries:
        if CHAMPION_ALIAS in aliases and "decision" in version.tags:
            lines.append(f"Version {version.number}: {version.tags['decision']}")
    lines += [f"Excluded: {day}, {reason}." for day, reason in rejected_days.items()]
    return CommandResult([summary.to_json() for summary in summaries], "\n".join(lines))


def _format_version_row(summary: VersionSummary) -> list[object]:
    version, aliases, is_pinned = summary
    return [
        version.number,
        ",".join([*aliases, "pinned"] if is_pinned else aliases),
        f"{version.created:%Y-%m-%d %H:%M}",
        version.tags.get("data_until", "")[:_MINUTE_TIMESTAMP_LENGTH],
        *(version.tags.get(tag, "") for tag in (*_TAG_COLUMNS, "gate_reasons")),
    ]


def handle_promote(arguments: Namespace, settings: Settings) -> CommandResult:
    """Make a version the champion, even if the gate rejected it."""
    reference, settings = resolve_registered_reference(arguments.model, settings)
    with open_registry(settings) as registry:
        version, accepted_days = admin.promote_version(registry, reference)
        is_pinned = registry.is_pinned()
        delivery_errors = publishing.deliver_champion_change(registry)
    text = f"Version {version.number} is the champion."
    if is_pinned:
        text += f" {_PINNED_NOTE}"
    if accepted_days:
        text += f" {_describe_accepted_days(accepted_days)}"
    value = {"champion": version.number, "accepted_days": accepted_days}
    return _build_delivery_result(value, text, delivery_errors)


def handle_rollback(arguments: Namespace, settings: Settings) -> CommandResult:
    """Restore the previous champion and pin it."""
    with open_registry(settings) as registry:
        replaced_champion = registry.get_champion()
        version = roll_back_champion(registry)
        restored_ids = (
            admin.list_newly_denied_ids(registry, version, replaced_champion) if replaced_champion else []
        )
        delivery_errors = publishing.deliver_champion_change(registry)
    text = f"Version {version.number} is the champion again. {_PINNED_NOTE}"
    record: dict[str, object] = {"champion": version.number}
    if restored_ids:
        record["no_longer_denied"] = restored_ids
        text += "\n" + _RESTORED_IDS_NOTE.format(count=len(restored_ids), example=restored_ids[0])
    return _build_delivery_result(record, text, delivery_errors)


def handle_publish(arguments: Namespace, settings: Settings) -> CommandResult:
    """Write the champion's exports to the destinations in the setting publish."""
    if not settings.publish:
        raise SettingsError("Nowhere to publish to. Give --publish a directory, a file or a URL.")
    with open_registry(settings) as registry:
        if delivery_errors := publishing.publish_champion(registry, arguments.adopt):
            raise StoreError(" ".join(delivery_errors))
        number = registry.resolve_version("champion").number
    destinations = redact_urls(list(settings.publish))
    text = f"Version {number} is in {', '.join(destinations)}."
    return CommandResult({"version": number, "published": destinations}, text)


def handle_pin(arguments: Namespace, settings: Settings) -> CommandResult:
    """Keep runs from replacing the champion. They still register their versions."""
    with open_registry(settings) as registry:
        number = admin.set_champion_pinned(registry, True).number
    text = f"Version {number} is the champion. {_PINNED_NOTE}"
    return CommandResult({"champion": number, "pinned": True}, text)


def handle_unpin(arguments: Namespace, settings: Settings) -> CommandResult:
    """Let the next version that passes the gate replace the champion."""
    with open_registry(settings) as registry:
        number = admin.set_champion_pinned(registry, False).number
    text = f"Version {number} is the champion until a later run passes the gate."
    return CommandResult({"champion": number, "pinned": False}, text)


def handle_accept(arguments: Namespace, settings: Settings) -> CommandResult:
    """Accept a day that the gate rejected, so that later runs train on it."""
    days = [parse_flag_value(date, "DAY", day) for day in arguments.days]
    with open_registry(settings) as registry:
        admin.accept_days(registry, days)
    return CommandResult({"accepted_days": days}, _describe_accepted_days(days))


def handle_prune(arguments: Namespace, settings: Settings) -> CommandResult:
    """Delete old versions and their snapshots, except those of an alias or a running experiment."""
    if arguments.keep < 0:
        raise SettingsError("--keep cannot be negative.")
    with open_registry(settings) as registry:
        if arguments.adopt and registry.is_local and not arguments.dry_run:
            adopt_shared_artifacts(registry.store)
        result = admin.prune_versions(registry, arguments.keep, arguments.dry_run, purge=arguments.purge)
        if not arguments.dry_run:
            ImpressionStore.from_settings(settings).delete_expired_files(
                parse_experiments(registry.get_tags())
            )
    action = "Would delete" if arguments.dry_run else "Deleted"
    lines = [f"{action} versions: {_format_numbers(result.deleted)}. Kept: {_format_numbers(result.kept)}."]
    if result.undeleted_files:
        lines += [_UNDELETED_FILES_NOTE, *result.undeleted_files]
    return CommandResult(result._asdict() | {"dry_run": arguments.dry_run}, "\n".join(lines))


def handle_ui(arguments: Namespace, settings: Settings) -> CommandResult:
    """Serve MLflow's UI on the store until stopped."""

    def print_url(url: str) -> None:
        print(f"MLflow: {url}", file=sys.stderr)

    with open_registry(settings) as registry:
        url = serve_ui(registry, arguments.port, _COMPARED_METRICS, print_url)
        is_remote_server = registry.uri.startswith("http")
    return CommandResult({"url": url}, _SHARED_VIEW_NOTE if is_remote_server else "")


def _build_delivery_result(value: dict[str, Any], text: str, delivery_errors: list[str]) -> CommandResult:
    """Return the result of a change of champion, with any failed deliveries and their exit status."""
    if delivery_errors:
        value = value | {"delivery_faults": delivery_errors}
    exit_status = get_exit_status(delivery_errors=delivery_errors)
    return CommandResult(value, "\n".join([text, *delivery_errors]), exit_status)


def _describe_accepted_days(days: list[date]) -> str:
    return f"Later runs will use {', '.join(map(str, days))}."


def _format_numbers(version_numbers: list[int]) -> str:
    return ", ".join(map(str, sorted(version_numbers))) or "none"

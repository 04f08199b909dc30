"""The commands that write to the state store: import-histories, erase-user and availability."""

from argparse import Namespace
from pathlib import Path

from trailvec.cli.options import CommandParser, CommandResult, Subparsers, add_command, add_log_argument
from trailvec.errors import ArtifactError
from trailvec.settings import Settings
from trailvec.settings.log import LogSettings, SessionSettings
from trailvec.settings.run import STATE_SETTINGS
from trailvec.utils.terminal import escape_control_characters
lazy from trailvec.data.id_map import IdList, parse_first_cell
lazy from trailvec.experiments.user_data import UserDataStore
lazy from trailvec.model import Model
lazy from trailvec.pipeline.user_histories import import_histories
lazy from trailvec.registry.loading import resolve_model_directory
lazy from trailvec.state import StateStore

_LOCATION_SETTINGS = ("store", "state_url")
_IMPORT_SETTINGS = (
    *LogSettings.model_fields,
    *(name for name in SessionSettings.model_fields if name != "min_count"),
    *STATE_SETTINGS,
    *("name", "store", "threads", "memory_limit"),
)


def add_commands(commands: Subparsers[CommandParser]) -> None:
    """Declare import-histories, erase-user and availability.

    Args:
        commands: The top-level parser's subcommands.
    """
    add_log_argument(add_command(commands, "import-histories", handle_import, _IMPORT_SETTINGS))
    parser = add_command(commands, "erase-user", handle_erase, (*_LOCATION_SETTINGS, "impressions"))
    parser.add_argument("user", metavar="ID", help="The user's id, as logged.")
    parser = add_command(commands, "availability", handle_availability, (*_LOCATION_SETTINGS, "name"))
    parser.add_argument(
        "--unavailable",
        type=Path,
        metavar="FILE",
        help="Replace the unavailable items with these, one id on each line. An empty file clears them.",
    )


# argparse shows each handler's docstring as its command's help.
def handle_import(arguments: Namespace, settings: Settings) -> CommandResult:
    """Store each user's history from a log, so that serve and recommend can look users up."""
    result = import_histories(arguments.logs or None, settings)
    lines = [f"Imported the histories of {result.users:,} users, from {result.events:,} events."]
    if result.erased_users:
        lines.append(f"Skipped {result.erased_users:,} erased users.")
    if result.dropped:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in result.dropped.items())
        lines.append(f"Dropped rows: {counts}.")
    return CommandResult(result._asdict(), "\n".join(lines))


def handle_erase(arguments: Namespace, settings: Settings) -> CommandResult:
    """Delete a user's stored history and impressions, and keep later imports from restoring the history."""
    UserDataStore(settings).erase_user(arguments.user)
    return CommandResult({"erased": True}, "Erased the user's history and impressions.")


def handle_availability(arguments: Namespace, settings: Settings) -> CommandResult:
    """Show or replace the set of items that no served list may hold."""
    state = StateStore(settings)
    if arguments.unavailable:
        count = state.set_unavailable(_read_unavailable_ids(arguments.unavailable, settings))
        return CommandResult({"unavailable": count}, f"{count:,} items are now unavailable.")
    item_ids = sorted(state.fetch_unavailable())
    text = "\n".join(map(escape_control_characters, item_ids))
    return CommandResult({"unavailable": item_ids}, text or "No item is unavailable.")


def _read_unavailable_ids(path: Path, settings: Settings) -> list[str]:
    """Return the id on each line of the file at path: its first cell, unless the champion knows the line."""
    id_list = IdList.from_file(path)
    first_cells = [parse_first_cell(line) for line in id_list.entries]
    if tuple(first_cells) == id_list.entries:  # No line is ambiguous, so the registry is not needed.
        return first_cells
    try:
        model_directory = resolve_model_directory(None, settings)
    except ArtifactError:  # Stock may be set before there is a champion.
        return first_cells
    return id_list.resolve_ids(Model.open(model_directory).retriever.id_map)

"""What all commands share: their declaration, the flags derived from settings, and flag suggestions."""

import argparse
import difflib
from argparse import Action, ArgumentParser
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, override

from pydantic import TypeAdapter, ValidationError

from trailvec.errors import SettingsError
from trailvec.settings import (
    DEFAULT_SETTINGS_FILE,
    SETTING_SUGGESTIONS,
    SETTINGS_GROUPS,
    Settings,
    describe_default,
    parse_settings,
    read_settings_file,
)

ALL_SETTINGS = [name for name in Settings.model_fields if name != "log"]
"""Every setting that has a flag. The log is a positional argument."""
_COMMON_SETTINGS = (
    *("task", "user", "session", "item", "time", "event", "where", "since", "cutoff", "lookback"),
    *("catalog", "denied", "exclude_seen", "dim", "epochs", "name", "store", "threads", "memory_limit"),
    "promote",
)
"""Listed first in --help."""
SETTING_PREFIX = "setting."
"""Distinguishes settings from a command's own arguments in the parsed namespace."""
_FLAG_SUGGESTIONS = (
    SETTING_SUGGESTIONS | dict.fromkeys(("n", "top", "topn", "top_k", "limit"), "k") | {"version": "model"}
)
_MIN_FLAG_SIMILARITY = 0.7
_MIN_PREFIX_LENGTH = 3
_MAX_SUGGESTED_COMMANDS = 4

Subparsers = argparse._SubParsersAction


@dataclass(frozen=True)
class CommandResult:
    """The result of a command.

    Attributes:
        value: The JSON value that is printed under --json.
        text: What is printed otherwise.
        exit_status: The process's exit status.
    """

    value: Any
    text: str
    exit_status: int = 0


class CommandParser(ArgumentParser):
    """A parser that raises SettingsError, where argparse would print its usage and exit.

    Attributes:
        pending_settings: The settings whose flags are not added yet. Adding those of all commands is slow.
    """

    pending_settings = frozenset[str]()

    def add_setting_flags(self) -> None:
        """Add a flag for each of `pending_settings`, in sections."""
        groups = [(group.__doc__, tuple(group.model_fields)) for group in SETTINGS_GROUPS]
        for title, group_names in (("Common settings", _COMMON_SETTINGS), *groups):
            if names := [name for name in group_names if name in self.pending_settings]:
                section = self.add_argument_group(title)
                for name in names:
                    _add_setting_flag(section, name)
                self.pending_settings -= set(names)

    @override
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        self.add_setting_flags()
        return super().parse_known_args(args, namespace)

    @override
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _ShortUsageFormatter(argparse.HelpFormatter):
    """Lists only positional and required arguments in the usage line, since all flags would fill a screen."""

    @override
    def add_usage(
        self, usage: str | None, actions: Iterable[Action], groups: Any, prefix: str | None = None
    ) -> None:
        required_actions = [action for action in actions if action.required or not action.option_strings]
        super().add_usage(usage, [Action(["FLAGS"], "", nargs=0), *required_actions], [], prefix)


def add_command(
    commands: Subparsers[CommandParser],
    name: str,
    handler: Callable[[argparse.Namespace, Settings], CommandResult],
    setting_names: Iterable[str] = (),
) -> CommandParser:
    """Add a command with --json and --config, and return its parser.

    Args:
        commands: The program's subparsers.
        name: The command's name.
        handler: Runs the command with its parsed arguments and settings. Its docstring is the help text.
        setting_names: The settings that get a flag.
    """
    parser = commands.add_parser(
        name,
        help=handler.__doc__,
        description=handler.__doc__,
        allow_abbrev=False,
        formatter_class=_ShortUsageFormatter,
    )
    parser.set_defaults(handler=handler, parser=parser)
    parser.add_argument("--json", action="store_true", help="Print one JSON value and nothing else.")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help=f"Settings file (default {DEFAULT_SETTINGS_FILE})."
    )
    parser.pending_settings = frozenset(setting_names)
    return parser


def _add_setting_flag(section: argparse._ArgumentGroup, setting_name: str) -> None:
    """Add the setting's flag, and its --no- form if it is boolean. An absent flag leaves it unset."""
    field = Settings.model_fields[setting_name]
    flag = setting_name.replace("_", "-")
    help_text = field.description or ""
    if default := describe_default(setting_name):
        help_text += f" Default: {default}."
    help_text = help_text.replace("%", "%%")
    options: dict[str, Any] = {"dest": SETTING_PREFIX + setting_name, "default": argparse.SUPPRESS}
    if field.annotation in (bool, bool | None):
        section.add_argument(f"--{flag}", nargs="?", const=True, metavar="BOOL", help=help_text, **options)
        section.add_argument(f"--no-{flag}", action="store_false", help=f"Same as --{flag} false.", **options)
    else:
        section.add_argument(f"--{flag}", metavar="VALUE", help=help_text, **options)


def load_settings(arguments: argparse.Namespace) -> Settings:
    """Return the settings of --config or trailvec.toml, overridden by the flags in arguments."""
    path = arguments.config or (DEFAULT_SETTINGS_FILE if DEFAULT_SETTINGS_FILE.exists() else None)
    file_values = read_settings_file(path) if path else {}
    return parse_settings(file_values | get_setting_flags(arguments))


def get_setting_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the unvalidated value of each setting that has a flag in arguments, by setting name."""
    return {
        name.removeprefix(SETTING_PREFIX): value
        for name, value in vars(arguments).items()
        if name.startswith(SETTING_PREFIX)
    }


def add_log_argument(parser: CommandParser) -> CommandParser:
    """Add the optional positional LOG arguments to parser, and return it."""
    parser.add_argument(
        "logs", nargs="*", metavar="LOG", help="A file, directory, glob or URL. Default: `log`."
    )
    return parser


def require_log_paths(arguments: argparse.Namespace, settings: Settings) -> list[str]:
    """Return the LOG arguments, or else settings.log. Both may be empty only if settings.query is set."""
    if not (arguments.logs or settings.log or settings.query):
        raise SettingsError("No log was given. Name one, or write trailvec.toml with `trailvec init LOG`.")
    return list(arguments.logs or settings.log)


def parse_html_path(text: str, hint: str = "") -> Path:
    """Return text as the path of an HTML file. hint is appended to the error for any other suffix."""
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"end the report's name in .html, unlike {text}{hint}")
    return Path(text)


def parse_flag_value(annotation: Any, flag: str, text: str) -> Any:
    """Return text converted to the type annotation, or raise a SettingsError that names flag."""
    try:
        return TypeAdapter(annotation).validate_python(text)
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise SettingsError(f"{flag} cannot be {text!r}: {message[0].lower()}{message[1:]}.") from None


def suggest_flag(argument: str, command: CommandParser, commands: Iterable[CommandParser]) -> str:
    """Return a sentence that names the flag that was probably meant, the commands that accept it, or --help.

    Args:
        argument: The argument that command does not accept.
        command: The parser of the command that was run.
        commands: The parsers of all commands.
    """
    unknown_flag = argument.partition("=")[0]
    name = _normalize_flag(unknown_flag)
    flags_by_name = {_normalize_flag(flag): flag for flag in _get_flag_actions(command)}
    if equivalent_flag := flags_by_name.get(name) or flags_by_name.get(_FLAG_SUGGESTIONS.get(name, "")):
        return f"Did you mean {equivalent_flag}?"
    if program_names := _find_commands_with_flag(unknown_flag, commands):
        return f"It is a flag of {', '.join(f'`{program_name}`' for program_name in program_names)}."
    completions = [
        other for other in flags_by_name if len(name) >= _MIN_PREFIX_LENGTH and other.startswith(name)
    ]
    matches = completions or difflib.get_close_matches(name, flags_by_name, n=1, cutoff=_MIN_FLAG_SIMILARITY)
    if matches:
        return f"Did you mean {flags_by_name[min(matches, key=len)]}?"
    return f"See `{command.prog} --help`."


def _find_commands_with_flag(flag: str, commands: Iterable[CommandParser]) -> list[str]:
    """Return the names of commands that accept flag, preferring those for which it is not a setting.

    For example, recommend's own --user is more relevant than the column setting that many commands share.
    """
    matches = [command for command in commands if flag in _get_flag_actions(command)]
    specific_matches = [
        command for command in matches if not _get_flag_actions(command)[flag].dest.startswith(SETTING_PREFIX)
    ]
    return [command.prog for command in (specific_matches or matches)[:_MAX_SUGGESTED_COMMANDS]]


def _get_flag_actions(command: CommandParser) -> dict[str, Action]:
    command.add_setting_flags()
    return command._option_string_actions  # argparse has no public list of a parser's flags.


def _normalize_flag(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_").lower()

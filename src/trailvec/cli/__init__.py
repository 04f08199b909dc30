"""The command line's entry point. Commands import their heavy dependencies lazily, when they run."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import cast

from trailvec.cli import evaluation, experiment, inspection, query, serve, state, train, users, versions
from trailvec.cli.exit_status import EXIT_FAILED, EXIT_INTERRUPTED
from trailvec.cli.options import CommandParser, CommandResult, load_settings, suggest_flag
from trailvec.errors import SettingsError, TrailvecError
from trailvec.utils.environment import limit_garbage_collection
from trailvec.utils.terminal import escape_control_characters, escape_output


@limit_garbage_collection()
def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, print its result, and return its exit status.

    Args:
        argv: The arguments after the program's name. By default, those of this process.
    """
    try:
        arguments = _parse_arguments(argv)
        with escape_output():
            result: CommandResult = arguments.handler(arguments, load_settings(arguments))
            _print_output(json.dumps(result.value, default=str) if arguments.json else result.text)
    except TrailvecError as error:
        print(escape_control_characters(f"trailvec: {error}"), file=sys.stderr)
        return EXIT_FAILED
    except KeyboardInterrupt:
        print("trailvec: interrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED
    return result.exit_status


def _parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = CommandParser(prog="trailvec", description="Learn item vectors from behaviour logs.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (inspection, train, query, users, state, serve, evaluation, experiment, versions):
        module.add_commands(commands)
    arguments, unknown_arguments = parser.parse_known_args(argv)
    if unknown_arguments:
        suggestion = suggest_flag(unknown_arguments[0], arguments.parser, commands.choices.values())
        raise SettingsError(f"Unknown argument {unknown_arguments[0]!r}. {suggestion}")
    return cast(Namespace, arguments)


def _print_output(text: str) -> None:
    """Print text to stdout. A reader that has closed the pipe, as `head` does, is not an error."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # The interpreter flushes stdout again at exit, which would fail in the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""The command that serves models over HTTP."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from pydantic import PositiveInt

from trailvec.cli.options import CommandParser, CommandResult, Subparsers, add_command, parse_flag_value
from trailvec.errors import SettingsError
from trailvec.settings import Settings
from trailvec.settings.run import IMPRESSION_SETTINGS, STATE_SETTINGS
from trailvec.utils.resources import get_cpu_count
lazy from trailvec.serving import access, server

_MAX_DEFAULT_WORKERS = 4
"""Each worker needs its own interpreter and kernels in memory."""


def add_commands(commands: Subparsers[CommandParser]) -> None:
    """Declare serve.

    Args:
        commands: The top-level parser's subcommands.
    """
    parser = add_command(commands, "serve", handle_serve, ("store", *STATE_SETTINGS, *IMPRESSION_SETTINGS))
    parser.add_argument(
        "--name",
        action="append",
        dest="names",
        metavar="NAME[=MODEL]",
        help="A registered model's name, and optionally its own --model. Repeat it to serve several models, "
        "of which the first is the default. Default: the setting name.",
    )
    parser.add_argument(
        "--model",
        default="champion",
        help="A version, or an alias or directory that is reloaded when it changes. Default: champion.",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=8000,
        metavar="N",
        help="The port to listen on, or 0 for any free one. Default: 8000.",
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="The address to listen on. Any but loopback needs a token. Default: 127.0.0.1.",
    )
    parser.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help="A file with the token that requests must send. Default: the variable TRAILVEC_TOKEN.",
    )
    parser.add_argument(
        "--workers",
        metavar="N",
        help=f"The number of worker processes. Default: one per core, up to {_MAX_DEFAULT_WORKERS}.",
    )
    parser.add_argument(
        "--max-queue",
        default="1024",
        metavar="N",
        help="Queries that may wait in a worker before more get status 503. Default: 1024.",
    )


def handle_serve(arguments: Namespace, settings: Settings) -> CommandResult:
    """Serve models over HTTP until stopped, and reload each champion when it changes."""
    worker_count = min(get_cpu_count(), _MAX_DEFAULT_WORKERS)
    if arguments.workers:
        worker_count = parse_flag_value(PositiveInt, "--workers", arguments.workers)
    url = server.run_server(
        _parse_references(arguments.names or [settings.name], arguments.model),
        settings,
        host=arguments.host,
        port=arguments.port,
        worker_count=worker_count,
        max_queue=parse_flag_value(PositiveInt, "--max-queue", arguments.max_queue),
        token=_read_token(arguments.token_file),
        on_ready=_print_address,
    )
    return CommandResult({"url": url}, "")


def _parse_references(name_flags: list[str], default_reference: str) -> dict[str, str]:
    """Return the version, alias or directory of each model by name, from flags of the form NAME[=MODEL]."""
    references = {}
    for name_flag in name_flags:
        name, _, reference = name_flag.partition("=")
        if name in references:
            raise SettingsError(f"--name {name} is given twice. Give each model its own name.")
        references[name] = reference or default_reference
    return references


def _print_address(url: str) -> None:
    print(f"Serving at {url}, with docs at {url}/docs", file=sys.stderr)


def _read_token(file: Path | None) -> str | None:
    """Return the token from the file or the environment. A flag would expose it in the process list."""
    if file is None:
        return os.environ.get(access.TOKEN_VARIABLE) or None
    try:
        return file.read_text(encoding="utf-8", errors="replace").strip()
    except OSError as error:
        raise SettingsError(f"Cannot read the token in {file}: {error.strerror}.") from None

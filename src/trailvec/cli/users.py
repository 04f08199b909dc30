"""The commands that read users' histories: audience, export of users, and the flag --user of queries."""

import sys
from argparse import SUPPRESS, BooleanOptionalAction, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from trailvec.cli.options import SETTING_PREFIX, CommandParser, CommandResult, Subparsers, add_command
from trailvec.errors import SettingsError
from trailvec.settings import Settings
lazy from trailvec.cli import query_input, query_output
lazy from trailvec.model import Model, Result
lazy from trailvec.model.export import validate_list_path
lazy from trailvec.model.paging import validate_k
lazy from trailvec.model.result_details import DetailOptions
lazy from trailvec.model.user_lists import RecommendOptions, require_item_index
lazy from trailvec.pipeline.user_histories import open_user_recommender
lazy from trailvec.ranking.filters import Filters
lazy from trailvec.state import StateStore


def add_commands(commands: Subparsers[CommandParser]) -> None:
    """Declare audience.

    Args:
        commands: The top-level parser's subcommands.
    """
    parser = add_command(commands, "audience", handle_audience, ("name", "store"))
    parser.add_argument("items", nargs=1, metavar="ITEM", help="An item's id, or its complete label.")
    parser.add_argument(
        "--by-label", action="store_true", help="Treat ITEM as words to search for in the labels."
    )
    parser.add_argument(
        "--model", default="champion", help="A version, alias or directory. Default: champion."
    )
    parser.add_argument("-k", type=int, default=20, metavar="N", help="The number of users. Default: 20.")
    add_user_flags(parser)


def add_user_flags(parser: CommandParser) -> None:
    """Add --exclude-seen, and the flags that locate users' histories.

    Args:
        parser: A command's parser.
    """
    parser.add_argument(
        "--exclude-seen",
        action=BooleanOptionalAction,
        help="Exclude the items of the session or the user's history. Default: as the model was trained.",
    )
    group = parser.add_argument_group("Users' histories")
    group.add_argument(
        "--log",
        nargs="+",
        action="extend",
        default=[],
        metavar="LOG",
        help="The log that holds the histories. Default: the log that the model was trained on.",
    )
    # These are the log's settings where and query. The flag --where is already a filter on items.
    group.add_argument(
        "--log-where",
        dest=f"{SETTING_PREFIX}where",
        default=SUPPRESS,
        metavar="SQL",
        help="The SQL condition on that log's rows. Default: the training run's where.",
    )
    group.add_argument(
        "--log-query",
        dest=f"{SETTING_PREFIX}query",
        default=SUPPRESS,
        metavar="SQL",
        help="The SQL query that reads that log. Default: the training run's query.",
    )


def handle_audience(arguments: Namespace, settings: Settings) -> CommandResult:
    """List the users whose next session most likely holds an item."""
    model = query_input.open_model(arguments, settings)
    (item_id,) = query_input.resolve_items(model, arguments)
    k = validate_k(arguments.k)
    with query_input.suggest_labels_on_error(model, [item_id]):
        require_item_index(model, item_id)
    with open_user_recommender(model, settings, arguments.log) as recommender:
        audience = recommender.find_audience(item_id, k, arguments.exclude_seen)

    lines = [query_output.format_item(item_id, model.labels([item_id])[0])]
    for rank, (user_id, score) in enumerate(audience, 1):
        lines.append(f"{rank:4}. {score:6.3f}  {query_output.format_item(user_id, None)}")
    if not audience:
        lines.append("      No users.")
    records = [{"user": user_id, "score": score} for user_id, score in audience]
    return CommandResult(records, "\n".join(lines))


def needs_log(arguments: Namespace, settings: Settings) -> bool:
    """Return whether --user is looked up in a log: with --log, or if the state store cannot know the user.

    Args:
        arguments: The parsed command line.
        settings: Locates the state store.
    """
    if arguments.log:
        return True
    state = StateStore(settings)
    return not (state.has_imported() or state.has_history(arguments.user))


def fetch_user_query(model: Model, arguments: Namespace, settings: Settings) -> list[Any]:
    """Return the stored history of --user, continued by any ITEM. An unknown user causes a warning on stderr.

    Args:
        model: The model that is queried.
        arguments: The parsed command line.
        settings: Locates the state store.
    """
    if getattr(arguments, "batch", None):
        raise SettingsError("Give only one of --batch FILE and --user ID.")
    state = StateStore(settings)
    if not state.has_history(arguments.user):
        print(f"trailvec: the state store has no user {arguments.user!r}.", file=sys.stderr)
    item_ids = query_input.resolve_items(model, arguments)
    return state.fetch_query(model, arguments.user, item_ids, arguments.unknown)


def format_user_results(model: Model, user_id: str, results: list[Result]) -> CommandResult:
    """Return the output of recommend --user.

    Args:
        model: The model that supplies the labels.
        user_id: The user, for the heading.
        results: The user's list.
    """
    output = query_output.format_results(model, [[]], [results], is_batch=False)
    heading = query_output.format_item(f"User {user_id}", None)
    return replace(output, text=f"{heading}\n{output.text}")


def recommend_for_user(model: Model, arguments: Namespace, settings: Settings) -> CommandResult:
    """Return the list of --user from a log. An unknown user gets popular items, and a warning on stderr.

    Args:
        model: The model that is queried.
        arguments: The parsed command line.
        settings: The settings with which the log is read.
    """
    if arguments.items or arguments.batch:
        raise SettingsError("Give only one of ITEM, --batch FILE and --user ID.")
    user_id = arguments.user
    options = _parse_options(model, arguments)
    details = DetailOptions.from_arguments(model.retriever, arguments.fields, arguments.reasons)
    with open_user_recommender(model, settings, arguments.log) as recommender:
        user_index = recommender.find_user_index(user_id)
        if user_index is None:
            warning = f"trailvec: the log has no user {user_id!r}, so these are best sellers."
            # A log that was exported from a float column spells the user 7 as 7.0.
            if recommender.find_user_index(f"{user_id}.0") is not None:
                warning += f" It does have {user_id}.0."
            print(warning, file=sys.stderr)
        results = recommender.recommend(user_index, options, details)
    return format_user_results(model, user_id, results)


def export_users(model: Model, path: Path, arguments: Namespace, settings: Settings) -> list[Path]:
    """Write every user's list for export --table users, and return the files written.

    Args:
        model: The model that is queried.
        path: The file, ending in .parquet or .csv.
        arguments: The parsed command line.
        settings: The settings with which the log is read.
    """
    if arguments.relation:
        raise SettingsError("A relation is between items, so it applies only to --table neighbours.")
    options = _parse_options(model, arguments)
    validate_list_path(path, "users' lists")
    with open_user_recommender(model, settings, arguments.log) as recommender:
        return recommender.export_lists(path, options, arguments.is_feed)


def _parse_options(model: Model, arguments: Namespace) -> RecommendOptions:
    """Return the validated options. This precedes reading the log, which may take minutes."""
    return RecommendOptions(
        filters=Filters(**query_input.parse_filters(model, arguments)),
        k=validate_k(arguments.k),
        exclude_seen=arguments.exclude_seen,
        blend=arguments.blend,
        exact=arguments.exact,
    )

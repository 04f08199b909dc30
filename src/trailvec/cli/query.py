"""The commands that query a model: similar, recommend, trending, rank, explain, report and export."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trailvec.cli import users
from trailvec.cli.export import add_adopt_flag, handle_export, parse_destination
from trailvec.cli.options import CommandParser, CommandResult, Subparsers, add_command, parse_html_path
from trailvec.data.id_map import split_cells
from trailvec.errors import ArtifactError, SettingsError, StoreError
from trailvec.ranking.filter_options import FILTER_SPECS, FilterSpec, FlatType
from trailvec.settings import Settings
from trailvec.settings.run import STATE_SETTINGS
lazy from trailvec.cli import query_input, query_output
lazy from trailvec.model.explain import explain
lazy from trailvec.model.unknown_items import BatchFunction, isolate_unknown_items
lazy from trailvec.pipeline.reporting import find_registry_status
lazy from trailvec.registry.loading import load_snapshot
lazy from trailvec.report import write_report

_ITEM_HELP = "An item's id, or its complete label."
_FLAG_OPTIONS: dict[FlatType, dict[str, Any]] = {
    "ids": {"type": Path},
    "expressions": {"action": "append"},
    "text": {},
    "float": {"type": float},
    "integer": {"type": int},
}
"""The argparse options of a filter that takes a value."""
_RANKER_FLAGS: dict[str, dict[str, Any]] = {
    "--no-blend": {
        "dest": "blend",
        "action": "store_false",
        "help": "Rank by the vectors alone, with no ranker.",
    },
    "--exact": {"action": "store_true", "help": "Do not use the model's approximate index."},
}


def add_commands(commands: Subparsers[CommandParser]) -> None:
    """Declare similar, recommend, trending, rank, explain, export and report.

    Args:
        commands: The top-level parser's subcommands.
    """
    _add_similar_flags(_add_model_command(commands, "similar", handle_similar, STATE_SETTINGS))
    _add_recommend_flags(_add_model_command(commands, "recommend", handle_recommend, STATE_SETTINGS))
    _add_trending_flags(_add_model_command(commands, "trending", handle_trending, STATE_SETTINGS))
    _add_rank_flags(_add_model_command(commands, "rank", handle_rank, STATE_SETTINGS))
    _add_explain_flags(_add_model_command(commands, "explain", handle_explain))
    _add_export_flags(_add_model_command(commands, "export", handle_export))
    _add_report_flags(_add_model_command(commands, "report", handle_report))


# argparse shows each handler's docstring as its command's help.
def handle_similar(arguments: Namespace, settings: Settings) -> CommandResult:
    """List the items that are most similar to an item, or its substitutes or complements."""
    model = query_input.open_model_with_stock(arguments, settings)
    item_ids = query_input.read_items(model, arguments)
    rank_items: BatchFunction[str] = partial(
        model.similar_batch,
        unknown=arguments.unknown,
        relation=arguments.relation,
        score=arguments.score,
        blend=arguments.blend,
        exact=arguments.exact,
        **query_input.parse_list_options(model, arguments),
    )
    is_batch = len(arguments.items) != 1
    with query_input.suggest_labels_on_error(model, item_ids):
        outcomes = isolate_unknown_items(rank_items, item_ids) if is_batch else rank_items(item_ids)
    return query_output.format_results(model, [[item_id] for item_id in item_ids], outcomes, is_batch)


def handle_recommend(arguments: Namespace, settings: Settings) -> CommandResult:
    """Recommend items for a session, given oldest event first, or for a user."""
    model = query_input.open_model_with_stock(arguments, settings)
    if arguments.user is not None and users.needs_log(arguments, settings):
        if arguments.relation:
            raise SettingsError("--relation needs the items of a cart. Give them instead of --user.")
        return users.recommend_for_user(model, arguments, settings)
    if arguments.log:
        raise SettingsError("--log holds users' histories, so it needs --user.")
    rank_sessions: BatchFunction[list[str]] = partial(
        model.recommend,
        exclude_seen=arguments.exclude_seen,
        unknown=arguments.unknown,
        relation=arguments.relation,
        blend=arguments.blend,
        exact=arguments.exact,
        **query_input.parse_list_options(model, arguments),
    )
    if arguments.user is not None:
        (results,) = rank_sessions([users.fetch_user_query(model, arguments, settings)])
        return users.format_user_results(model, arguments.user, results)
    sessions = query_input.read_sessions(model, arguments)
    is_batch = not arguments.items
    outcomes = isolate_unknown_items(rank_sessions, sessions) if is_batch else rank_sessions(sessions)
    return query_output.format_results(model, sessions, outcomes, is_batch)


def handle_trending(arguments: Namespace, settings: Settings) -> CommandResult:
    """List recent best sellers."""
    model = query_input.open_model_with_stock(arguments, settings)
    results = model.get_trending(item=arguments.item, **query_input.parse_list_options(model, arguments))
    return query_output.format_results(model, [[]], [results], is_batch=False)


def handle_rank(arguments: Namespace, settings: Settings) -> CommandResult:
    """Order candidates, such as search results, for a session so far."""
    model = query_input.open_model_with_stock(arguments, settings)
    session = query_input.resolve_items(model, arguments)
    results = model.rank_candidates(
        session if arguments.user is None else users.fetch_user_query(model, arguments, settings),
        query_input.read_id_file(model, arguments.candidates),
        exclude_seen=arguments.exclude_seen,
        unknown=arguments.unknown,
        blend=arguments.blend,
        **query_input.parse_list_options(model, arguments),
    )
    return query_output.format_results(model, [session], [results], is_batch=False)


def handle_explain(arguments: Namespace, settings: Settings) -> CommandResult:
    """Show two items' vector scores, their co-occurrence and the contexts that they share."""
    model = query_input.open_model(arguments, settings)
    first_id, second_id = query_input.resolve_items(model, arguments)
    snapshot, snapshot_error = None, ""
    try:
        snapshot = load_snapshot(arguments.model, settings)
    except (ArtifactError, StoreError) as error:
        snapshot_error = str(error)
    with query_input.suggest_labels_on_error(model, [first_id, second_id]):
        explanation = explain(model, first_id, second_id, snapshot)
    return query_output.format_explanation(explanation, snapshot_error)


def handle_report(arguments: Namespace, settings: Settings) -> CommandResult:
    """Write a model's report as one HTML file that works offline."""
    model = query_input.open_model(arguments, settings)
    snapshot = None
    with suppress(ArtifactError, StoreError):  # The page then says which pairs have no count.
        snapshot = load_snapshot(arguments.model, settings)
    write_report(model, arguments.file, find_registry_status(model.metadata, settings), sessions=snapshot)
    return CommandResult({"file": str(arguments.file)}, f"Wrote {arguments.file}.")


def _add_model_command(
    commands: Subparsers[CommandParser],
    name: str,
    handler: Callable[[Namespace, Settings], CommandResult],
    setting_names: tuple[str, ...] = (),
) -> CommandParser:
    parser = add_command(commands, name, handler, ("name", "store", *setting_names))
    parser.add_argument(
        "--model", default="champion", help="A version, alias or directory. Default: champion."
    )
    return parser


def _add_similar_flags(parser: CommandParser) -> None:
    _add_query_arguments(parser, batch_line="One id")
    _add_result_flags(parser, default_k=10)
    _add_detail_flags(parser)
    parser.add_argument(
        "--score", help="Rank by this score of the vectors alone: input, context or input-context."
    )
    _add_relation_flag(parser)


def _add_recommend_flags(parser: CommandParser) -> None:
    _add_query_arguments(parser, batch_line="One session, as ids separated by commas,")
    _add_result_flags(parser, default_k=20)
    _add_detail_flags(parser)
    parser.add_argument("--relation", choices=("complement",), help="List items to buy with the whole cart.")
    parser.add_argument("--user", metavar="ID", help="A user of the state store, or else of the log.")
    users.add_user_flags(parser)


def _add_trending_flags(parser: CommandParser) -> None:
    parser.add_argument(
        "--item", metavar="ID", help="The item that --same, --different and --within compare with."
    )
    _add_result_flags(parser, default_k=20, ranker_flags=())
    _add_detail_flags(parser)


def _add_rank_flags(parser: CommandParser) -> None:
    parser.add_argument("items", nargs="*", metavar="ITEM", help=f"An event of the session. {_ITEM_HELP}")
    parser.add_argument(
        "--candidates",
        type=Path,
        required=True,
        metavar="FILE",
        help="The ids to order, one on each line.",
    )
    parser.add_argument("--user", metavar="ID", help="Continue this user's history in the state store.")
    parser.add_argument("--exclude-seen", action="store_true", help="Remove the session's own items.")
    _add_unknown_flag(parser)
    _add_by_label_flag(parser)
    _add_result_flags(parser, default_k=None, ranker_flags=("--no-blend",))
    _add_detail_flags(parser)


def _add_explain_flags(parser: CommandParser) -> None:
    parser.add_argument("items", nargs=2, metavar="ITEM", help=_ITEM_HELP)
    _add_by_label_flag(parser)


def _add_export_flags(parser: CommandParser) -> None:
    parser.add_argument(
        "file",
        type=parse_destination,
        metavar="FILE",
        help="Ends in .parquet, .npy, .txt or .bin (word2vec), or .csv. Or a database's URL#table.",
    )
    parser.add_argument(
        "--table",
        choices=("keys", "queries", "input", "context", "neighbours", "users"),
        help="queries @ keys is the stored vector score. Default: keys, or neighbours for .csv.",
    )
    parser.add_argument(
        "--for",
        dest="use",
        choices=("similar", "recommend"),
        default="similar",
        help="The list type whose score is exported.",
    )
    parser.add_argument(
        "--feed",
        dest="is_feed",
        action="store_true",
        help="For a .csv that a program reads: escape only formulas, and not plain ids such as -aB3x.",
    )
    add_adopt_flag(parser)
    _add_relation_flag(parser)
    users.add_user_flags(parser)
    _add_result_flags(parser, default_k=10, has_pages=False)


def _add_report_flags(parser: CommandParser) -> None:
    def parse_report_path(text: str) -> Path:
        return parse_html_path(text, ". --model names the model")

    parser.add_argument(
        "file",
        nargs="?",
        type=parse_report_path,
        default=Path("report.html"),
        metavar="FILE",
        help="Default: report.html.",
    )


def _add_query_arguments(parser: CommandParser, batch_line: str) -> None:
    """Add the ways to name a query. batch_line describes one line of the --batch file."""
    parser.add_argument("items", nargs="*", metavar="ITEM", help=_ITEM_HELP)
    parser.add_argument(
        "--batch", type=Path, metavar="FILE", help=f"{batch_line} on each line, instead of ITEM."
    )
    _add_unknown_flag(parser)
    _add_by_label_flag(parser)


def _add_unknown_flag(parser: CommandParser) -> None:
    parser.add_argument(
        "--unknown",
        metavar="POLICY",
        help="What to do with an unknown id: error, skip, popular or attributes. Default: the model's.",
    )


def _add_detail_flags(parser: CommandParser) -> None:
    add_flag = parser.add_argument_group("Details of each result").add_argument
    add_flag(
        "--fields",
        type=split_cells,
        action="extend",
        metavar="NAMES",
        help="Add these fields, separated by commas: label, and any attributes of the catalogue.",
    )
    add_flag(
        "--reasons",
        action="store_true",
        help="Add each result's reason, such as the query item that led to it.",
    )


def _add_by_label_flag(parser: CommandParser) -> None:
    parser.add_argument(
        "--by-label", action="store_true", help="Treat each ITEM as words to search for in the labels."
    )


def _add_relation_flag(parser: CommandParser) -> None:
    parser.add_argument(
        "--relation",
        choices=("substitute", "complement"),
        help="List items to buy instead of the item, or items to buy with it.",
    )


def _add_result_flags(
    parser: CommandParser,
    default_k: int | None,
    ranker_flags: Iterable[str] = _RANKER_FLAGS,
    has_pages: bool = True,
) -> None:
    """Add -k, a flag for each filter, and the given keys of _RANKER_FLAGS. --offset needs has_pages."""
    add_flag = parser.add_argument_group("Results").add_argument
    add_flag(
        "-k",
        type=int,
        default=default_k,
        metavar="N",
        help=f"Results for each query. Default: {default_k or 'all'}.",
    )
    for name, spec in FILTER_SPECS.items():
        flag_name = name.replace("_", "-")
        if name == "offset" and not has_pages:
            parser.set_defaults(offset=None)
        elif spec.flat_type == "boolean":
            add_flag(f"--no-{flag_name}", dest=name, action="store_false", help=_format_filter_help(spec))
        else:
            metavar = "FILE" if spec.flat_type == "ids" else spec.metavar
            add_flag(
                f"--{flag_name}",
                metavar=metavar,
                help=_format_filter_help(spec),
                **_FLAG_OPTIONS[spec.flat_type],
            )
    for flag in ranker_flags:
        add_flag(flag, **_RANKER_FLAGS[flag])


def _format_filter_help(spec: FilterSpec) -> str:
    """Return the help of a filter's flag, escaped for argparse."""
    if spec.flat_type == "boolean":
        text = f"Do not {spec.description[0].lower()}{spec.description[1:]}"
    elif spec.flat_type == "ids":
        text = f"{spec.description} FILE has one id on each line."
    elif spec.flag_example:
        text = f"{spec.description} Example: {spec.flag_example}."
    else:
        text = spec.description
    return text.replace("%", "%%")

"""The export command: vectors or lists, to a file or a database table."""

import tempfile
from argparse import Namespace
from pathlib import Path

lazy import pyarrow.parquet as pq
lazy from fsspec.implementations.local import LocalFileSystem

from trailvec.cli import users
from trailvec.cli.options import CommandParser, CommandResult
from trailvec.errors import SettingsError, StoreError
from trailvec.settings import Settings
from trailvec.utils import databases
lazy from trailvec.cli import query_input
lazy from trailvec.model import Model
lazy from trailvec.model.export import export_neighbours, export_vectors, get_output_paths
lazy from trailvec.pipeline.destinations.files import check_files, get_marker_name
lazy from trailvec.pipeline.destinations.ownership import ExportOwner
lazy from trailvec.pipeline.destinations.tables import replace_table
lazy from trailvec.ranking.filters import Filters
lazy from trailvec.utils.filesystem import write_atomically


def parse_destination(text: str) -> Path | str:
    """Return a file's Path. A database URL stays a string, since a Path would collapse its slashes."""
    return text if databases.is_database_url(text) else Path(text)


def add_adopt_flag(parser: CommandParser) -> None:
    """Add --adopt to the parser of a command that writes exports."""
    parser.add_argument(
        "--adopt",
        action="store_true",
        help="Replace files or a table that are unmarked or another model's, and mark them for this model.",
    )


def handle_export(arguments: Namespace, settings: Settings) -> CommandResult:
    """Write a model's vectors, or every item's or user's top k, for other tools."""
    model = query_input.open_model(arguments, settings)
    owner = ExportOwner(model.metadata.settings.get("name", settings.name), arguments.adopt)
    export_to_destination = _export_to_file if isinstance(arguments.file, Path) else _export_to_database
    return export_to_destination(model, owner, arguments, settings)


def _export_to_file(
    model: Model, owner: ExportOwner, arguments: Namespace, settings: Settings
) -> CommandResult:
    path: Path = arguments.file
    table_type = _choose_table_type(arguments, is_list_name=path.suffix.lower() == ".csv")
    file_names = [output_path.name for output_path in get_output_paths(path)]
    try:
        check_files(LocalFileSystem(), path.absolute().parent.as_posix(), file_names, owner)
    except OSError as error:
        raise StoreError(f"Cannot check who owns {path}: {error}. Choose another destination.") from error
    files = _write_table(model, table_type, path, arguments, settings)
    for file in files:
        with write_atomically(file.with_name(get_marker_name(file.name))) as temporary_path:
            temporary_path.write_text(owner.format_marker())
    names = [str(file) for file in files]
    return CommandResult(
        {"files": names, "table": table_type}, _describe_export(model, table_type, names, arguments)
    )


def _export_to_database(
    model: Model, owner: ExportOwner, arguments: Namespace, settings: Settings
) -> CommandResult:
    """Write a Parquet file first, which keeps the database's transaction short, and then load it."""
    url, table = databases.split_table_fragment(arguments.file)
    if not table:
        raise SettingsError(
            f"Name the table to replace, as in {databases.format_display_url(url)}#neighbours."
        )
    table_type = _choose_table_type(arguments, is_list_name=table.lower().endswith("neighbours"))
    with tempfile.TemporaryDirectory(prefix="trailvec-") as directory:
        (file,) = _write_table(model, table_type, Path(directory, "rows.parquet"), arguments, settings)
        with pq.ParquetFile(file) as parquet_file:
            row_count = replace_table(url, table, parquet_file.iter_batches(), owner)
    names = [f"{databases.format_display_url(url)}#{table}"]
    value = {"files": names, "table": table_type, "rows": row_count}
    return CommandResult(value, _describe_export(model, table_type, names, arguments))


def _choose_table_type(arguments: Namespace, is_list_name: bool) -> str:
    """Return --table or its default. is_list_name says whether the destination's name implies lists."""
    return arguments.table or ("neighbours" if arguments.relation or is_list_name else "keys")


def _write_table(
    model: Model, table_type: str, path: Path, arguments: Namespace, settings: Settings
) -> list[Path]:
    """Write the table to path, and return the files written."""
    if table_type == "users":
        return users.export_users(model, path, arguments, settings)
    if arguments.log or arguments.exclude_seen is not None:
        raise SettingsError("--log and --exclude-seen apply only to --table users.")
    filters = Filters(**query_input.parse_filters(model, arguments))
    if table_type == "neighbours":
        options = {name: getattr(arguments, name) for name in ("exact", "blend", "relation", "is_feed")}
        return export_neighbours(model, path, arguments.k, arguments.use, filters, **options)
    if filters != Filters() or arguments.relation:
        raise SettingsError(
            "Filters and relations apply only to --table neighbours. A vector table always has every item."
        )
    return export_vectors(model, path, table_type, arguments.use)


def _describe_export(model: Model, table_type: str, names: list[str], arguments: Namespace) -> str:
    text = f"Wrote the {table_type} table to {' and '.join(names)}."
    if table_type != "keys":
        return text
    space = model.retriever.get_space(arguments.use)
    is_symmetric = arguments.use == "similar" and space.queries is space.keys
    other_row = "another row" if is_symmetric else "a row of --table queries"
    return f"{text} A row's dot product with {other_row} is the vector score behind {arguments.use}."

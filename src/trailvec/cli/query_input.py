"""Read a query's model, items, sessions and filters from the parsed command line."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from trailvec.cli.query_output import format_item
from trailvec.data.id_map import IdList, read_lines, split_cells
from trailvec.errors import DataError, SettingsError, UnknownItemError
from trailvec.model import Model
from trailvec.ranking.filter_options import FILTER_SPECS, FilterOptions
from trailvec.registry.loading import resolve_model_directory
from trailvec.settings import Settings
from trailvec.state import StateStore
from trailvec.state.stock import StockTracker
lazy from trailvec.model.label_search import find_items_by_label

MAX_SUGGESTED_ITEMS = 8


def open_model(arguments: Namespace, settings: Settings) -> Model:
    """Return the model that --model names.

    Args:
        arguments: The parsed command line.
        settings: Locates the registry.
    """
    return Model.open(resolve_model_directory(arguments.model, settings))


def open_model_with_stock(arguments: Namespace, settings: Settings) -> Model:
    """Return the model that --model names, whose lists lack the state store's unavailable items.

    Args:
        arguments: The parsed command line.
        settings: Locates the registry and the state store.
    """
    model = open_model(arguments, settings)
    stock = StockTracker(StateStore(settings))
    if stock.startup_error:
        print(
            f"trailvec: using the last known unavailable items, if any. {stock.startup_error}",
            file=sys.stderr,
        )
    model.retriever.set_unavailable(stock.unavailable_ids)
    return model


def read_items(model: Model, arguments: Namespace) -> list[str]:
    """Return the item ids of the ITEM arguments, or those in the --batch file.

    Args:
        model: The model that is queried.
        arguments: The parsed command line.
    """
    if _uses_batch_file(arguments):
        return read_id_file(model, arguments.batch)
    return resolve_items(model, arguments)


def read_sessions(model: Model, arguments: Namespace) -> list[list[str]]:
    """Return one session of the ITEM arguments, or one for each line of the --batch file.

    Args:
        model: The model that is queried.
        arguments: The parsed command line.
    """
    if _uses_batch_file(arguments):
        return [[cell for cell in split_cells(line) if cell] for line in read_lines(arguments.batch)]
    return [resolve_items(model, arguments)]


def resolve_items(model: Model, arguments: Namespace) -> list[str]:
    """Return the item id of each ITEM argument.

    A known id stands for itself, and other text is looked up as a complete label. With --by-label, every
    argument is looked up as a label, or else as words of one.

    Args:
        model: The model that is queried.
        arguments: The parsed command line.

    Raises:
        DataError: An argument matches several labels.
        UnknownItemError: With --by-label, an argument matches no label.
    """
    item_indices = model.retriever.id_map.lookup_indices(arguments.items)
    return [
        text
        if item_index >= 0 and not arguments.by_label
        else _resolve_label(model, text, arguments.by_label)
        for text, item_index in zip(arguments.items, item_indices, strict=True)
    ]


def parse_filters(model: Model, arguments: Namespace) -> FilterOptions:
    """Return the filter flags as keyword arguments, with each file of ids read.

    Args:
        model: The model that is queried. A file with none of its ids causes a warning on stderr.
        arguments: The parsed command line.
    """
    filters: dict[str, Any] = {}
    for name, spec in FILTER_SPECS.items():
        value = getattr(arguments, name)
        if spec.flat_type == "ids" and value is not None:
            item_ids = read_id_file(model, value)
            if item_ids and (model.retriever.id_map.lookup_indices(item_ids) < 0).all():
                print(f"trailvec: the model knows none of the ids in {value}.", file=sys.stderr)
            value = item_ids
        filters[name] = value
    return cast(FilterOptions, filters)


def parse_list_options(model: Model, arguments: Namespace) -> dict[str, Any]:
    """Return k, the filters and the requested details, as keyword arguments of any query method.

    Args:
        model: The model that is queried.
        arguments: The parsed command line.
    """
    details = {"fields": arguments.fields, "reasons": arguments.reasons}
    return {"k": arguments.k, **details, **parse_filters(model, arguments)}


@contextmanager
def suggest_labels_on_error(model: Model, item_ids: list[str]) -> Iterator[None]:
    """Add to an UnknownItemError the items whose labels contain the words of the first unknown id.

    Args:
        model: The model that the block queries.
        item_ids: The ids that it queries.
    """
    try:
        yield
    except UnknownItemError as error:
        is_unknown = model.retriever.id_map.lookup_indices(item_ids) < 0
        if not is_unknown.any():
            raise
        matches = find_items_by_label(model, item_ids[is_unknown.argmax()], exact_match=False)
        if not matches:
            raise
        raise UnknownItemError(f"{error} These labels match it:{_format_matches(model, matches)}") from None


def _resolve_label(model: Model, text: str, match_words: bool) -> str:
    """Return the id of the one item whose label matches. Without match_words, unmatched text is returned."""
    matches = find_items_by_label(model, text, exact_match=True)
    if match_words and not matches:
        matches = find_items_by_label(model, text, exact_match=False)
        if not matches:
            raise UnknownItemError(f"No item's label holds the words {text!r}. Try fewer words.")
    if len(matches) > 1:
        raise DataError(f"{text!r} names several items. Give the id of one:{_format_matches(model, matches)}")
    return matches[0] if matches else text


def _format_matches(model: Model, item_ids: list[str]) -> str:
    """Return an indented line for each of the first items, each preceded by a newline."""
    shown_ids = item_ids[:MAX_SUGGESTED_ITEMS]
    lines = list(map(format_item, shown_ids, model.labels(shown_ids), strict=True))
    if len(item_ids) > len(shown_ids):
        lines.append(f"and {len(item_ids) - len(shown_ids):,} more")
    return "".join(f"\n  {line}" for line in lines)


def _uses_batch_file(arguments: Namespace) -> bool:
    """Return whether the queries come from --batch. Exactly one of it and ITEM must be supplied."""
    if bool(arguments.items) == bool(arguments.batch):
        raise SettingsError("Give either ITEM or --batch FILE.")
    return bool(arguments.batch)


def read_id_file(model: Model, file: Path) -> list[str]:
    """Return the ids in a file with one on each line.

    Args:
        model: The model that is queried. A line that is none of its ids stands for its first cell.
        file: The UTF-8 file.
    """
    return IdList.from_file(file).resolve_ids(model.retriever.id_map)

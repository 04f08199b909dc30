"""The example requests of /docs. Their ids and attribute values come from the served model, so they work."""

from typing import Any

from trailvec.model import Model

type RequestExamples = dict[str, dict[str, Any]]
"""Request bodies by title."""

EXAMPLE_USER = "example-user"
_PLACEHOLDER_IDS = ["ITEM_1", "ITEM_2", "ITEM_3"]
_UNKNOWN_ID = "not-in-the-model"


def add_request_examples(document: dict[str, Any], model: Model | None) -> dict[str, Any]:
    """Return an OpenAPI document, after adding examples to the body of each of its routes.

    Args:
        document: The document, which is modified.
        model: The source of the ids, or None for placeholders, if the reader may not query the model.
    """
    for path, examples in build_request_examples(model).items():
        for operation in document["paths"].get(path, {}).values():
            operation["requestBody"]["content"]["application/json"]["examples"] = {
                title: {"summary": title, "value": body} for title, body in examples.items()
            }
    return document


def build_request_examples(model: Model | None) -> dict[str, RequestExamples]:
    """Return the examples of each path.

    Args:
        model: The source of the ids and attributes, or None for placeholders.
    """
    item_ids = [result.item for result in model.get_trending(3)] if model else []
    first_id, second_id, third_id = (item_ids * 3)[:3] or _PLACEHOLDER_IDS
    where = _find_condition(model, first_id) if model and item_ids else {}
    item_filter = {"where": where} if where else {"denied": [third_id]}
    details = {"fields": ["label", *where], "reasons": True}
    session = [first_id, {"item": second_id, "event": "cart"}]
    return {
        "/similar": {
            "One item": {"item": first_id, "k": 5},
            "A filter": {"item": first_id, "k": 5, **item_filter, **details},
            "A batch": {"items": [first_id, second_id], "k": 5},
        },
        "/recommend": {
            "One session": {"items": session, "k": 5},
            "A filter": {"items": session, "k": 5, **item_filter, **details},
            "A user": {"user": EXAMPLE_USER, "k": 5},
            "A batch": {"sessions": [[first_id], [second_id, third_id]], "k": 5},
        },
        "/trending": {
            "The first page": {"k": 5},
            "The second page": {"k": 5, "offset": 5},
            "A filter": {"k": 5, **item_filter, **details},
        },
        "/rank": {
            "Search results": {"items": [first_id], "candidates": [_UNKNOWN_ID, third_id, second_id]},
            "A user": {"user": EXAMPLE_USER, "candidates": [first_id, third_id, second_id]},
        },
        "/events": {"One click": {"events": [{"user": EXAMPLE_USER, "item": first_id, "event": "view"}]}},
        # Executing this example replaces the live set, so it names no real item.
        "/availability": {"One item": {"unavailable": [_UNKNOWN_ID]}},
    }


def _find_condition(model: Model, item_id: str) -> dict[str, Any]:
    """Return a `where` that the item meets, on a category if possible. It is empty without attributes."""
    attributes = model.retriever.attributes
    item_indices = model.retriever.id_map.lookup_indices([item_id])
    for name in (*attributes.category_names, *attributes.names):
        (value,) = attributes.get_values(name, item_indices)
        if value is not None:
            return {name: value}
    return {}

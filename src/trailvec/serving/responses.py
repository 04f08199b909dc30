"""The schemas of response bodies. Their docstrings appear in the OpenAPI document.

A query's response is encoded without its class, because validation would slow each request.
"""

from typing import Any, Literal

from pydantic import BaseModel

from trailvec.model.results import Reason


class ScoredItem(BaseModel, use_attribute_docstrings=True):
    """One entry of a list."""

    item: str
    score: float
    source: Literal["learned", "inferred", "fallback", "trending", "unknown"]
    fields: dict[str, Any] | None = None
    """The requested `fields`. A missing value is null."""
    reason: Reason | None = None
    """Present if the request has `reasons`."""


class QueryError(BaseModel, use_attribute_docstrings=True):
    """A query of a batch that has an unknown item. Its list is empty."""

    index: int
    """Its position in the batch, from 0."""
    error: str


class QueryResponse(BaseModel, use_attribute_docstrings=True):
    """The lists of a successful query."""

    version: int | None
    """The model version that ranked them. A directory that was never registered has none."""
    results: list[ScoredItem] | list[list[ScoredItem]]
    """Best first. A batch gets one list for each query."""
    errors: list[QueryError] | None = None
    """Present if some queries of a batch failed."""
    history: Literal["stored", "empty", "unavailable"] | None = None
    """Present if `user` was looked up: whether the user has stored events, or the state store is down."""
    warning: str | None = None
    """Present if the state store is down, so that the list comes from the request alone."""
    recommendation_id: str | None = None
    """Present if the list is logged as an impression: its unique id in that log."""
    experiment: str | None = None
    """The running experiment, if the request has `user`."""
    variant: Literal["control", "treatment"] | None = None
    """The user's variant in it."""


class ErrorResponse(BaseModel):
    """The body of every error response."""

    version: int | None
    error: str


class ModelHealth(BaseModel):
    """The state of one of the server's models."""

    version: int | None
    problem: str | None


class HealthResponse(BaseModel, use_attribute_docstrings=True):
    """The server's state."""

    status: Literal["ok"]
    version: int | None
    problem: str | None
    """Why the server cannot reload from the registry or read the state store. It still serves `version`."""
    models: dict[str, ModelHealth] | None = None
    """Each model by name, if there are several. `version` is the first one's."""


class EventsResponse(BaseModel, use_attribute_docstrings=True):
    """The numbers of stored and dropped events."""

    accepted: int
    """The number of events that were stored."""
    dropped: dict[str, int]
    """The others, by reason: duplicate, event_type, no_user, implausible_time, too_old or erased."""


class AvailabilityResponse(BaseModel, use_attribute_docstrings=True):
    """The stored set."""

    unavailable: int
    """The number of distinct ids."""


class ErasureResponse(BaseModel):
    """The user has no stored data, whether or not there was any."""

    erased: bool

"""The schemas of query requests. Their docstrings appear in the OpenAPI document."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NotRequired, TypedDict, override

from pydantic import AfterValidator, BaseModel, ConfigDict, FailFast, Field, create_model, with_config

from trailvec.errors import DataError
from trailvec.model import Model, Result
from trailvec.ranking.filter_options import FILTER_SPECS, Id, JsonArray
from trailvec.settings.retrieval import UnknownItemPolicy
from trailvec.settings.training import ScoreName

STRICT_CONFIG = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
_ROUTING_FIELDS = ("model", "user")
"""The fields that the server handles itself, and does not pass to the model."""


@with_config(STRICT_CONFIG)
class EventPayload(TypedDict):
    """An event of a session, with its optional details."""

    item: Id
    event: NotRequired[str | None]
    """Its type, such as view or purchase."""
    time: NotRequired[str | int | float | None]
    """ISO 8601 text, or seconds or milliseconds since 1970."""


def _yield_gil(event: EventPayload) -> EventPayload:
    """Return event. Pydantic holds the GIL until it calls Python code, and events are slow to validate."""
    return event


type Session = JsonArray[Id | Annotated[EventPayload, AfterValidator(_yield_gil)]]
type History = JsonArray[Session]


class _StrictRequest(BaseModel):
    model_config = STRICT_CONFIG


if TYPE_CHECKING:  # A type checker cannot follow a generated base class.

    class _FilteredRequest(_StrictRequest):
        offset: int | None

else:
    _FilteredRequest = create_model(
        "_FilteredRequest",
        __base__=_StrictRequest,
        **{
            name: (spec.json_type, Field(spec.default, description=spec.help_text))
            for name, spec in FILTER_SPECS.items()
        },
    )


class QueryRequest(_FilteredRequest):
    """The fields that all queries share: `k`, each of `FilterOptions`, and the options below."""

    SINGLE_FIELD: ClassVar[str]
    """The field that holds one query."""
    BATCH_FIELD: ClassVar[str | None] = None
    """The field that holds a list of queries instead, if the path has one."""
    USAGE: ClassVar[str]
    """A sentence on those fields, which follows an error in one of them."""
    DEFAULT_BODY: ClassVar[bytes] = b""
    """The JSON that an empty body stands for, if the path needs no field."""

    k: int | None = Field(None, ge=1)
    """The number of results. Default: all."""
    model: str | None = None
    """The name of one of the server's models. Default: the first."""
    user: Id | None = None
    """The user who will see the list. /recommend and /rank continue this user's stored history."""
    fields: JsonArray[str] | None = None
    """Give each result these `fields`: label, and any attributes of the catalogue."""
    reasons: bool = False
    """Give each result its `reason`, such as the query item that led to it."""

    @property
    def page_size(self) -> int:
        """The largest number of results that a query returns."""
        return self.k or 0

    @property
    def depth(self) -> int:
        """The number of results that are ranked for each query, including the skipped ones."""
        return max(self.offset or 0, 0) + self.page_size

    def get_queries(self) -> tuple[list[Any], bool]:
        """Return the queries, and whether they are a batch.

        Raises:
            DataError: The path has a BATCH_FIELD, and the request lacks both fields or has both.
        """
        single_query = getattr(self, self.SINGLE_FIELD)
        if self.BATCH_FIELD is None:
            return [single_query], False
        batch_queries = getattr(self, self.BATCH_FIELD)
        if (single_query is None) == (batch_queries is None):
            raise DataError(f"Give exactly one of these fields: {self.SINGLE_FIELD}, {self.BATCH_FIELD}.")
        return ([single_query], False) if batch_queries is None else (batch_queries, True)

    def bind_query(self, query: Any) -> Any:
        """Return one of this request's queries with the other data that `execute_queries` needs for it."""
        return query

    def get_options(self) -> dict[str, Any]:
        """Return the supplied options, sorted by name. For the others, the Python method's defaults apply."""
        query_fields = {self.SINGLE_FIELD, self.BATCH_FIELD, "candidates"}
        option_names = self.model_fields_set.difference(query_fields, _ROUTING_FIELDS)
        return {name: getattr(self, name) for name in sorted(option_names)}

    def get_query_type(self, queries: list[Any]) -> str:
        """Return the name of the queries' type. One call of the model takes queries of only one type.

        Args:
            queries: This request's queries.
        """
        return "id"

    def execute_queries(self, model: Model, queries: list[Any]) -> list[list[Result]]:
        """Return the list of each query, under this request's options.

        Args:
            model: The model in use.
            queries: The bound queries of this request, and of others with the same options and query type.
        """
        raise NotImplementedError


class _RankerRequest(QueryRequest):
    unknown: UnknownItemPolicy | None = None
    """The policy for an id with no learned vector. Default: the model's."""
    blend: bool = True
    """False ranks by the vectors alone."""


class SimilarRequest(_RankerRequest):
    """The items most similar to an item or a vector, as `Model.similar` returns them."""

    SINGLE_FIELD = "item"
    BATCH_FIELD = "items"
    USAGE = "/similar takes one id in item, or a batch of ids in items. For a session, use /recommend."

    item: Id | Annotated[list[float], FailFast(), Field(min_length=1)] | None = None
    """An id, or a vector such as a row of the exported `queries` table."""
    items: JsonArray[Id] | None = None
    """A batch of ids, instead of `item`. `results` then holds a list for each."""
    k: int = Field(10, ge=1)
    """The number of results for each query."""
    relation: Literal["substitute", "complement"] | None = None
    """Return items to buy instead of the item, or items to buy with it."""
    score: ScoreName | None = None
    """Rank by this score of the vectors alone."""
    exact: bool = False
    """Do not use the model's approximate index."""

    @override
    def get_query_type(self, queries: list[Any]) -> str:
        return "vector" if isinstance(self.item, list) else "id"

    @override
    def execute_queries(self, model: Model, queries: list[Any]) -> list[list[Result]]:
        if self.get_query_type(queries) == "vector":
            return [model.similar(vector, **self.get_options()) for vector in queries]
        return model.similar_batch(queries, **self.get_options())


class SessionRequest(_RankerRequest):
    """The fields of the paths whose query is a session or a history."""

    SINGLE_FIELD = "items"

    items: Session | History | None = None
    """A session, oldest event first, or for the task personal a history: a list of sessions."""

    @override
    def get_queries(self) -> tuple[list[Any], bool]:
        if self.user is None:
            return super().get_queries()
        if self.BATCH_FIELD and getattr(self, self.BATCH_FIELD) is not None:
            raise DataError(f"user continues one session, so it cannot be combined with {self.BATCH_FIELD}.")
        return [self.items or []], False

    @override
    def get_query_type(self, queries: list[Any]) -> str:
        has_history = any(query and type(query[0]) is list for query in queries)
        return "history" if has_history else "session"

    def _validate_query_type(self, model: Model, queries: list[Any]) -> None:
        if not model.takes_histories and self.get_query_type(queries) == "history":
            raise DataError(f"A list of sessions is a history, which needs the task personal. {self.USAGE}")


class RecommendRequest(SessionRequest):
    """The best items for a session or a user's history, as `Model.recommend` returns them."""

    BATCH_FIELD = "sessions"
    USAGE = "/recommend takes a user, one session in items, or a batch of sessions in sessions."

    sessions: JsonArray[Session | History] | None = None
    """A batch of those, instead of `items`. `results` then holds a list for each."""
    k: int = Field(20, ge=1)
    """The number of results for each query."""
    relation: Literal["complement"] | None = None
    """Take the session as a cart, and return items to buy with the whole of it."""
    exclude_seen: bool | None = None
    """Exclude the query's own items. Default: as the model was trained."""
    exact: bool = False
    """Do not use the model's approximate index."""

    @override
    def execute_queries(self, model: Model, queries: list[Any]) -> list[list[Result]]:
        self._validate_query_type(model, queries)
        return model.recommend(queries, **self.get_options())


class RankRequest(SessionRequest):
    """All supplied candidates in the best order for a session, as `Model.rank_candidates` returns them."""

    USAGE = "/rank takes a user or one session in items, and the ids to order in candidates."

    candidates: JsonArray[Id]
    """The ids to order, such as search results. Unknown ones come last, with the source unknown."""
    exclude_seen: bool = False
    """Remove the session's own items from the candidates."""

    @property
    @override
    def page_size(self) -> int:
        return min(self.k or self.depth, self.depth)

    @property
    @override
    def depth(self) -> int:
        return len(self.candidates)

    @override
    def bind_query(self, query: Any) -> Any:
        return query or [], self.candidates

    @override
    def execute_queries(self, model: Model, queries: list[Any]) -> list[list[Result]]:
        sessions = [session for session, _ in queries]
        self._validate_query_type(model, sessions)
        candidates = [item_ids for _, item_ids in queries]
        return model.rank_candidates_batch(sessions, candidates, **self.get_options())


class TrendingRequest(QueryRequest):
    """Recent best sellers, as `Model.get_trending` returns them."""

    SINGLE_FIELD = "item"
    USAGE = "/trending needs no query. For same, different and within, it takes one id in item."
    DEFAULT_BODY = b"{}"

    item: Id | None = None
    """An id for `same`, `different` and `within` to compare with. It is not listed itself."""
    k: int = Field(20, ge=1)
    """The number of results."""

    @override
    def get_query_type(self, queries: list[Any]) -> str:
        return repr(self.item)  # Requests with equal items and options share one list.

    @override
    def execute_queries(self, model: Model, queries: list[Any]) -> list[list[Result]]:
        return [model.get_trending(item=self.item, **self.get_options())] * len(queries)


REQUEST_TYPES: dict[str, type[QueryRequest]] = {
    "/similar": SimilarRequest,
    "/recommend": RecommendRequest,
    "/trending": TrendingRequest,
    "/rank": RankRequest,
}

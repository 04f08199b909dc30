"""The one declaration of the query filters.

Python's keyword arguments and their help, the command line's flags, the HTTP fields and the MLflow params are
all derived from `FilterOptions`. A new filter is declared here and applied in `ranking.filters`.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal, TypedDict, TypeVar

from pydantic import FailFast

from trailvec.data.id_map import ItemId

type Expressions = str | Iterable[str]
type WhereInput = Mapping[str, Any] | Expressions
type AmountsInput = Mapping[str, float | str] | Expressions
type BoostsInput = Mapping[str, float | Mapping[Any, float]] | Expressions
type FlatType = Literal["ids", "expressions", "text", "float", "integer", "boolean"]

# Validation of a container stops at its first invalid entry. `type` statements would add a named schema to
# the OpenAPI document for each use.
T = TypeVar("T")
JsonArray = Annotated[list[T], FailFast()]
JsonObject = Annotated[dict[str, T], FailFast()]
type Id = str | int
type Value = str | bool | int | float
_JsonOperand = Value | JsonArray[Value]

_DOCSTRING_WIDTH = 100
_FILTERS_PLACEHOLDER = "    **filters: See `FilterOptions`."


@dataclass(frozen=True)
class FilterSpec:
    """How one filter appears in each interface.

    Attributes:
        description: Its meaning, shown in every interface.
        json_type: The type of its HTTP field.
        flat_type: The type of its flag and its MLflow param, which cannot hold mappings.
        metavar: The placeholder of its flag's value.
        example: A value in Python and JSON syntax.
        flag_example: A value in the syntax of a flag.
        default: The value that applies no filter.
    """

    description: str
    json_type: Any
    flat_type: FlatType
    metavar: str = ""
    example: str = ""
    flag_example: str = ""
    default: bool | None = None

    @property
    def help_text(self) -> str:
        """The description with its example, for Python and HTTP."""
        return f"{self.description} Example: {self.example}." if self.example else self.description


class _AllowedFilter(TypedDict, total=False):
    allowed: Annotated[
        Iterable[ItemId] | None,
        FilterSpec(
            "Return only these ids. They may include items that the model considers discontinued.",
            json_type=JsonArray[Id] | None,
            flat_type="ids",
        ),
    ]


class KeywordFilters(TypedDict, total=False):
    """The filters other than `allowed`, which the query methods also accept by position."""

    denied: Annotated[
        Iterable[ItemId] | None,
        FilterSpec(
            "Never return these ids, in addition to the denied ids that the model stores.",
            json_type=JsonArray[Id] | None,
            flat_type="ids",
        ),
    ]
    where: Annotated[
        WhereInput | None,
        FilterSpec(
            "Return only items whose catalogue attributes meet these conditions.",
            json_type=JsonObject[_JsonOperand | JsonObject[_JsonOperand]] | str | JsonArray[str] | None,
            flat_type="expressions",
            metavar="CONDITION",
            example='{"brand": ["a", "b"], "price": {"<": 5}}, or "price < 5", or a list of such texts',
            flag_example="brand=Acme or 'price<5'",
        ),
    ]
    same: Annotated[
        str | None,
        FilterSpec(
            "An attribute in which a result must share a value with the query's last known item.",
            json_type=str | None,
            flat_type="text",
            metavar="ATTRIBUTE",
        ),
    ]
    different: Annotated[
        str | None,
        FilterSpec(
            "An attribute in which a result must share no value with any item of the session or cart.",
            json_type=str | None,
            flat_type="text",
            metavar="ATTRIBUTE",
        ),
    ]
    within: Annotated[
        AmountsInput | None,
        FilterSpec(
            "The largest relative difference of a numeric attribute from the query's last known item.",
            json_type=JsonObject[float | str] | None,
            flat_type="expressions",
            metavar="ATTRIBUTE=SHARE",
            example='{"price": 0.3}',
            flag_example="price=30%",
        ),
    ]
    cap: Annotated[
        AmountsInput | None,
        FilterSpec(
            "The maximum number of results for each value of an attribute.",
            json_type=JsonObject[int] | None,
            flat_type="expressions",
            metavar="ATTRIBUTE=N",
            example='{"brand": 2}',
            flag_example="brand=2",
        ),
    ]
    boost: Annotated[
        BoostsInput | None,
        FilterSpec(
            "Multiply the scores of the items that meet a condition by a factor.",
            json_type=JsonObject[float | JsonObject[float]] | None,
            flat_type="expressions",
            metavar="CONDITION:FACTOR",
            example='{"brand": {"Acme": 2}} or {"price < 5": 1.5}',
            flag_example="brand=Acme:2",
        ),
    ]
    min_score: Annotated[
        float | None,
        FilterSpec(
            "Exclude results with a lower score, after any boost.",
            json_type=float | None,
            flat_type="float",
            metavar="SCORE",
        ),
    ]
    active_within: Annotated[
        timedelta | str | None,
        FilterSpec(
            "Override the stored rule on inactive items: a duration such as 90d, or auto or off.",
            json_type=str | None,
            flat_type="text",
            metavar="SPAN",
        ),
    ]
    min_events: Annotated[
        int | None,
        FilterSpec(
            "Override the stored minimum event count of a result. 0 also disables the fallback for query "
            "items with few events.",
            json_type=int | None,
            flat_type="integer",
            metavar="N",
        ),
    ]
    stored_denied: Annotated[
        bool,
        FilterSpec(
            "Exclude the denied ids that the model stores.", json_type=bool, flat_type="boolean", default=True
        ),
    ]
    offset: Annotated[
        int | None,
        FilterSpec(
            "Skip this many leading results. With k=20, the second page has an offset of 20.",
            json_type=int | None,
            flat_type="integer",
            metavar="N",
        ),
    ]


class FilterOptions(_AllowedFilter, KeywordFilters):
    """Every filter of a query, as a Python caller supplies it."""


FILTER_SPECS: Mapping[str, FilterSpec] = frozendict(
    {name: annotation.__metadata__[0] for name, annotation in FilterOptions.__annotations__.items()}
)


def add_filter_help[Method: Callable[..., Any]](method: Method) -> Method:
    """Return method, with each filter listed in its signature and its docstring for `help()`.

    Args:
        method: A function whose last parameter is `**filters`, with the docstring entry
            "**filters: See `FilterOptions`."
    """
    signature = inspect.signature(method)
    *parameters, _ = signature.parameters.values()
    docstring_entries = []
    for name, spec in FILTER_SPECS.items():
        entry = f"{name}: {spec.help_text}"
        docstring_entries.append(
            textwrap.fill(entry, _DOCSTRING_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
        )
        if name not in signature.parameters:
            python_type = FilterOptions.__annotations__[name].__origin__
            parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=spec.default)
            parameters.append(parameter.replace(annotation=python_type))
    method.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    method.__doc__ = (method.__doc__ or "").replace(_FILTERS_PLACEHOLDER, "\n".join(docstring_entries))
    return method

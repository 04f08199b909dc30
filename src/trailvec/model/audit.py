"""Typed records of the gate's measurements of a version's lists."""

from typing import Annotated

from pydantic import Field

from trailvec.model.manifest_record import ManifestRecord


class LabelledItem(ManifestRecord):
    """An item id and its label, if it has one."""

    item: str
    label: str | None


class ListDifference(LabelledItem):
    """One item's neighbour lists under two models.

    Attributes:
        shared: The number of items in both lists.
        lists: Each model's list, by model name.
    """

    shared: int
    lists: dict[str, list[LabelledItem]]


class ListStatistics(ManifestRecord):
    """Statistics of one model's ten neighbours for each popular item.

    Attributes:
        filled: The fraction of slots that hold an item.
        distinct: The number of distinct items in the lists.
        rare: The fraction of slots that hold an item with fewer than five events.
        dead: The fraction of slots that hold an item with no event in the newest quarter of the log. None
            for a log with no times.
        reach: The fraction of that quarter's events whose item is eligible for the model's lists.
        catalog: For each attribute, the number of items that have a value. None without a catalogue.
    """

    filled: float
    distinct: int
    rare: float
    dead: float | None
    reach: float
    catalog: dict[str, int] | None


class ItemExposure(LabelledItem):
    """How widely one item is recommended.

    Attributes:
        share: The fraction of the popular items' lists that hold it.
        champion_share: The same fraction under the champion, if there is one.
    """

    share: float
    champion_share: float | None


class PairCheck(ManifestRecord):
    """The result of one rule on a pair of items.

    Attributes:
        item: The id whose list is checked.
        neighbour: The id that the rule requires or forbids in that list.
        required: True if the neighbour is required, and False if it is forbidden.
        rank: The neighbour's rank in the list, or None if it is absent.
    """

    item: str
    neighbour: str
    required: bool
    rank: int | None

    @property
    def holds(self) -> bool:
        """Whether the list satisfies the rule."""
        return self.required == (self.rank is not None)


class ListAudit(ManifestRecord):
    """The gate's measurements of the lists that a version would serve.

    Attributes:
        lists: The number of popular items whose lists were measured.
        statistics: The statistics of those lists.
        champion: The version number of the champion that they were compared with.
        champion_statistics: The statistics of the champion's lists.
        exposures: The items that occur in the most lists.
        pairs: The result of each pair rule.
        changed_lists: The lists that differ most from the champion's.
        best: The version number of an earlier champion that still ranks better, and that the next version
            must therefore match too.
    """

    lists: int
    statistics: Annotated[ListStatistics, Field(alias="figures")]
    champion: int | None = None
    champion_statistics: Annotated[ListStatistics | None, Field(alias="champion_figures")] = None
    exposures: Annotated[list[ItemExposure], Field(alias="widespread")] = []
    pairs: list[PairCheck] = []
    changed_lists: list[ListDifference] = []
    best: int | None = None

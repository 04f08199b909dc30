"""The state of assigning roles to columns, and the filters that narrow a role's candidate columns."""

from collections.abc import Callable

from trailvec.ingest.schema_inference.column_profile import ColumnProfile
from trailvec.settings.column_names import rank_columns_for_role, resolve_column

type Candidates = dict[str, int]
"""The rank of each column that may have a role, in column order. A lower rank is more likely."""


class RoleAssignment:
    """The roles that are assigned so far, and what remains to be reported or asked.

    Args:
        profile: A sample of the log.
        configured_roles: The column that a setting or a preset names for each role. An empty name disables
            the role.

    Attributes:
        roles: The column of each assigned role, including provisional ones.
        reserved_columns: Columns that get no role by inference, such as the parts of a date.
        notes: Inferences to report to the user.
        problems: A message for each role that the user must set.
        suggested_settings: For each such role, a column that would work, or "" if none is known.
    """

    def __init__(self, profile: ColumnProfile, configured_roles: dict[str, str]) -> None:
        self.profile = profile
        self.configured_roles = configured_roles
        self.roles = {
            role: resolve_column(role, name, profile.column_names)
            for role, name in configured_roles.items()
            if name
        }
        self.reserved_columns: set[str] = set()
        self.notes: list[str] = []
        self.problems: list[str] = []
        self.suggested_settings: dict[str, str] = {}

    @property
    def unassigned_columns(self) -> list[str]:
        """The columns that have no role yet."""
        used_columns = {*self.roles.values(), *self.reserved_columns}
        return [name for name in self.profile.column_names if name not in used_columns]

    def get_candidates(self, role: str) -> Candidates:
        """Return the unassigned columns whose names suggest `role`, or none if the role is configured."""
        return {} if role in self.configured_roles else rank_columns_for_role(role, self.unassigned_columns)

    def keep_fullest(self, candidates: Candidates, min_fraction: float, *within: str) -> Candidates:
        """Return the `candidates` with at least `min_fraction` of the fullest one's number of values.

        Only the rows that have a value in each of the columns `within` are counted.
        """
        if len(candidates) < 2:
            return candidates
        counts = {name: self.profile.count_non_null(name, *within) for name in candidates}
        min_count = min_fraction * max(counts.values())
        return keep_preferred(candidates, lambda name: counts[name] >= min_count)

    def is_item_attribute(self, name: str) -> bool:
        """Return whether the column `name` varies, and is a function of the item."""
        return (
            "item" in self.roles
            and self.profile.is_determined_by(name, self.roles["item"])
            and self.profile.count_distinct(name) > 1
        )


def keep_preferred(candidates: Candidates, predicate: Callable[[str], bool]) -> Candidates:
    """Return the `candidates` whose names satisfy `predicate`, or all of them if none does."""
    if len(candidates) < 2:
        return candidates
    return {name: rank for name, rank in candidates.items() if predicate(name)} or candidates


def keep_best_ranked(candidates: Candidates) -> Candidates:
    """Return the `candidates` that have the lowest rank."""
    best_rank = min(candidates.values(), default=0)
    return {name: rank for name, rank in candidates.items() if rank == best_rank}


def keep_first(candidates: Candidates) -> Candidates:
    """Return only the first of `candidates`, if there is one."""
    return dict(list(candidates.items())[:1])

"""The base class of the records that a manifest stores."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class ManifestRecord(BaseModel):
    """An immutable part of a manifest. Keys that a later release adds are preserved."""

    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        protected_namespaces=(),
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with other values.

        Args:
            **changes: New values by field name.
        """
        return self.model_copy(update=changes)

    def to_json(self) -> dict[str, Any]:
        """Return the assigned fields as JSON values, under their stored keys."""
        return self.model_dump(mode="json", exclude_unset=True)

"""The stored record of a day that the gate has rejected."""

from pydantic import BaseModel


class DayDecision(BaseModel, frozen=True):
    """The gate's decision on one day, which the registry stores as JSON.

    Attributes:
        reason: The reason's name and a description, as shown to users.
        fingerprint: The fingerprint of the day's rows when it was rejected, or None if it had no rows.
        accepted: Whether a user has since accepted the day.
    """

    reason: str
    fingerprint: str | None
    accepted: bool = False

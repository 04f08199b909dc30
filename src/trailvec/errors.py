"""The exceptions that trailvec raises. Each message states the cause and the remedy."""

from collections.abc import Iterator, Mapping

TRANSIENT_HTTP_STATUSES = (408, 429, 500, 502, 503, 504)
"""The statuses of responses after which a retry may succeed."""


class TrailvecError(Exception):
    """The base class of trailvec's errors. The command line prints the message and exits 2."""


class SettingsError(TrailvecError, ValueError):
    """A setting is unknown, out of range or in conflict with another."""


class DataError(TrailvecError, ValueError):
    """The log, sessions or request cannot be used as given."""


class NoEventsError(DataError):
    """The log has no events to train on."""


class UpToDateError(DataError):
    """The log has no event that the champion lacks."""


class TrainingError(TrailvecError):
    """Training produced no usable vectors."""


class ArtifactError(TrailvecError):
    """A stored model is missing, corrupt or of a newer format."""


class CorruptCorpusError(ArtifactError):
    """A corpus's files are unreadable, or contradict each other or the ledger."""


class StoreError(TrailvecError):
    """The store, the disk under it or a tracking or orchestration server cannot be used."""


class UnknownItemError(TrailvecError, LookupError):
    """The model has no vector for an item.

    Attributes:
        query_messages: By the index of each query of the call that has an unknown item, its own message.
    """

    query_messages: Mapping[int, str] = frozendict()


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield error, followed by its chain of explicit causes and implicit contexts."""
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)

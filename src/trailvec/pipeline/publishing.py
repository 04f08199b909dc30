"""Delivery after a decision: exports and webhook notifications. A failed delivery undoes no promotion."""

import html
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from uuid import uuid4

import httpx

from trailvec.errors import TrailvecError, iter_causes
from trailvec.pipeline.destinations.ownership import ExportOwner
from trailvec.pipeline.result import TrainResult
from trailvec.pipeline.retry import is_transient_error
from trailvec.registry import CHAMPION_ALIAS
from trailvec.settings import Settings
from trailvec.utils.error_redaction import redact_error_message
from trailvec.utils.redaction import redact_urls
from trailvec.utils.retry import call_with_retries
lazy from trailvec.model import Model
lazy from trailvec.pipeline.cache import open_workspace
lazy from trailvec.pipeline.exports import write_exports
lazy from trailvec.registry.versions import ModelRegistry

_RETRY_DELAYS_SECONDS = (1, 4)
_MAX_NOTIFICATION_LENGTH = 3000
_MAX_TAG_LENGTH = 2000
_WEBHOOK_TIMEOUT_SECONDS = 10
_DESTINATIONS_TAG = "published_to"
_PUBLISH_PENDING_TAG = "publish_failed"


def deliver_run_result(registry: ModelRegistry, result: TrainResult) -> list[str]:
    """Publish and notify after a run, as registry.settings specify.

    Args:
        registry: The model's registry.
        result: The run's result. The champion is published if it changed, or if the last publish failed.

    Returns:
        A message, which is safe to store, for each delivery that failed.
    """
    settings = registry.settings
    errors = []
    if settings.publish and settings.promote:
        is_pending = result.promoted or registry.get_tags().get(_PUBLISH_PENDING_TAG) == "true"
        errors = publish_champion(registry) if is_pending else []
    is_subscribed = settings.notify_promotions and result.status != "superseded"
    if result.status == "rejected" or result.stale or errors or is_subscribed:
        lines = [f"version {result.version} is {result.status}.", result.stale, result.decision, *errors]
        errors += send_notification(settings, "\n".join(filter(None, lines)))
    _record_delivery_errors(registry, result.version, errors)
    return errors


def deliver_champion_change(registry: ModelRegistry) -> list[str]:
    """Publish and notify after a manual promotion or a rollback, and return a message for each failure."""
    settings = registry.settings
    champion = registry.resolve_version(CHAMPION_ALIAS)
    errors = publish_champion(registry) if settings.publish else _check_unconfigured_destinations(registry)
    if errors or settings.notify_promotions:
        lines = [f"version {champion.number} is the champion.", champion.tags.get("decision"), *errors]
        errors += send_notification(settings, "\n".join(filter(None, lines)))
    _record_delivery_errors(registry, champion.number, errors)
    return errors


def publish_champion(registry: ModelRegistry, adopt: bool = False) -> list[str]:
    """Write the current champion's exports, and return a message for each destination that failed.

    Args:
        registry: The model's registry, whose `publish` setting lists the destinations.
        adopt: Whether to take over destinations that are unmarked or marked for another model.
    """
    settings, store = registry.settings, registry.store
    owner = ExportOwner(settings.name, adopt)
    errors = []
    # The champion is read under the lock, so that the later of two concurrent changes writes last.
    with store.acquire_lock(f"publish-{settings.name}"), _suppress_request_logs():
        champion = registry.resolve_version(CHAMPION_ALIAS)
        # The tag stays set if this process is killed, so the next run publishes again.
        registry.set_tag(_PUBLISH_PENDING_TAG, "true")
        load_model = cache(lambda: Model.open(registry.fetch_model_directory(champion)))

        def write_destination(destination: str) -> None:
            with open_workspace(store, str(uuid4()), settings.cache_limit) as workspace:
                write_exports(
                    load_model(), champion.number, destination, settings, workspace.create_directory(), owner
                )

        previous_destinations = registry.get_tags().get(_DESTINATIONS_TAG, "").split(", ")
        written_destinations = []
        for destination in settings.publish:
            public_name = redact_urls(destination)
            action = f"publish version {champion.number} to {public_name}"
            failures = _deliver_with_retries(action, partial(write_destination, destination))
            errors += [
                f"{failure} Version {champion.number} is the champion, but that destination is not up to "
                "date. Fix the cause, then run `trailvec publish`."
                for failure in failures
            ]
            if not failures or public_name in previous_destinations:
                written_destinations.append(public_name)
        if written_destinations:
            registry.set_tag(_DESTINATIONS_TAG, ", ".join(written_destinations)[:_MAX_TAG_LENGTH])
        registry.set_tag(_PUBLISH_PENDING_TAG, "true" if errors else "false")
    return errors


def _check_unconfigured_destinations(registry: ModelRegistry) -> list[str]:
    """Return an error message if the model has been published, but `publish` is now unset.

    An explicitly empty `publish` declares that those destinations are no longer in use.
    """
    destinations = registry.get_tags().get(_DESTINATIONS_TAG)
    if not destinations:
        return []
    if "publish" in registry.settings.model_fields_set:
        registry.set_tag(_DESTINATIONS_TAG, "")
        return []
    return [
        f"{destinations} may still hold another version. Run `trailvec publish --publish DESTINATION`. "
        "If it is no longer in use, set `publish = []` in trailvec.toml."
    ]


def send_notification(settings: Settings, text: str) -> list[str]:
    """Post text to settings.notify, if that is set, and return a message if the request failed."""
    if not settings.notify:
        return []
    # Slack takes <...> for links and mentions, and the text may hold an item's id.
    truncated_text = f"trailvec {settings.name}: {text}"[:_MAX_NOTIFICATION_LENGTH]
    message = {"text": html.escape(truncated_text, quote=False)}

    def post_message() -> None:
        httpx.post(str(settings.notify), json=message, timeout=_WEBHOOK_TIMEOUT_SECONDS).raise_for_status()

    with _suppress_request_logs():
        return _deliver_with_retries("post to the webhook", post_message)


@contextmanager
def _suppress_request_logs() -> Iterator[None]:
    """Drop this thread's httpx log records: they would reveal a webhook's URL or a presigned one."""
    thread_id = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    logger = logging.getLogger("httpx")
    logger.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_thread)


def notify_failure(settings: Settings, message: str) -> None:
    """Notify the webhook that a run failed with message, which must already be redacted."""
    for error_message in send_notification(settings, f"a run failed. {message}"):
        print(error_message, file=sys.stderr)


@contextmanager
def notify_on_failure(settings: Settings) -> Iterator[None]:
    """Notify settings.notify if the block raises, and re-raise."""
    try:
        yield
    except Exception as error:
        notify_failure(settings, redact_error_message(error))
        raise


def _deliver_with_retries(action: str, deliver: Callable[[], None]) -> list[str]:
    """Call deliver, retrying transient and unknown errors. Return [], or one message that names action."""
    try:
        call_with_retries(deliver, _RETRY_DELAYS_SECONDS, _should_retry)
    except Exception as error:
        return [f"Could not {action}: {_describe_error(error).rstrip('.')}."]
    return []


def _should_retry(error: Exception) -> bool:
    """Return whether error is transient or cannot be classified, as an fsspec backend's own types cannot."""
    is_classified = isinstance(error, TrailvecError | OSError | ImportError | ValueError | httpx.HTTPError)
    return not is_classified or is_transient_error(error)


def _describe_error(error: Exception) -> str:
    """Return the cause of error, without third-party messages, which may contain a secret URL."""
    if isinstance(error, httpx.HTTPStatusError):
        return f"it returned status {error.response.status_code}"
    if isinstance(error, TrailvecError | ImportError) or "Protocol not known" in str(error):
        return str(redact_urls(str(error)))
    reasons = (cause.strerror for cause in iter_causes(error) if isinstance(cause, OSError) and cause.errno)
    return str(redact_urls(next(reasons, None) or type(error).__name__))


def _record_delivery_errors(registry: ModelRegistry, number: int, errors: list[str]) -> None:
    if errors:
        with suppress(Exception):  # The caller also reports them.
            registry.set_version_tag(number, "delivery_faults", " ".join(errors)[:_MAX_TAG_LENGTH])

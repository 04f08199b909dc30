"""Serve each user's variant while an experiment runs, and log the lists that users are served."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import orjson

from trailvec.errors import TrailvecError
from trailvec.experiments.impressions import Impression, ImpressionStore, ImpressionWriter
from trailvec.model import Model
from trailvec.serving.holdout import to_trending_job
from trailvec.serving.jobs import QueryJob
from trailvec.serving.metrics import ServerMetrics
from trailvec.serving.polling import EXPIRY_INTERVAL_SECONDS, POLL_SECONDS, start_periodic_thread
from trailvec.serving.reloading import ModelLocator
from trailvec.serving.variants import ExperimentReloader
from trailvec.state.live_events import EventRules
from trailvec.state.store import get_current_time

FLUSH_TIMEOUT_SECONDS = 10
"""How long a stopping worker waits for each model's last write."""
_ERASURE_THREAD_COUNT = 4
_RECOMMENDATION_ID_BYTES = 16

_logger = logging.getLogger(__name__)

type JobExecutor = Callable[[Model, QueryJob], Awaitable[bytes]]


class _ModelState(NamedTuple):
    reloader: ExperimentReloader
    impression_store: ImpressionStore
    writer: ImpressionWriter
    always_logs: bool

    @property
    def is_logging(self) -> bool:
        return self.always_logs or self.reloader.loaded is not None


class ServedExperiments:
    """The running experiments and the impression log of one worker's models.

    Args:
        locators: The models. The first is the default.
        metrics: Counts the written and the dropped impressions.
    """

    def __init__(self, locators: Sequence[ModelLocator], metrics: ServerMetrics) -> None:
        self._states: dict[str, _ModelState] = {}
        for locator in locators:
            impression_store = ImpressionStore.from_settings(locator.settings)
            self._states[locator.settings.name] = _ModelState(
                ExperimentReloader(locator),
                impression_store,
                ImpressionWriter(impression_store, metrics.record_impressions),
                locator.settings.log_impressions,
            )
        # An erasure waits for other workers' queues, which must not occupy the threads that rank or write.
        self._erasure_pool = ThreadPoolExecutor(_ERASURE_THREAD_COUNT)

    def is_logging(self, model_name: str) -> bool:
        """Return whether the requests of model_name that have a user belong in `execute_job`."""
        state = self._states.get(model_name)
        return state is not None and state.is_logging

    def find_problem(self) -> str | None:
        """Return the first reason why a model's experiments cannot be followed, or None."""
        return next(filter(None, (state.reloader.problem for state in self._states.values())), None)

    async def execute_job(self, model_name: str, model: Model, job: QueryJob, execute: JobExecutor) -> bytes:
        """Return the JSON response of the user's variant with its `recommendation_id`, and log it.

        Args:
            model_name: The model that the request addresses.
            model: Its version in use, which serves anonymous users, and all if no experiment runs.
            job: A job whose request has a user.
            execute: Returns a model's JSON response to a job.
        """
        user_id = str(job.request.user)
        if EventRules.from_model(model).is_anonymous(user_id):
            return await execute(model, job)
        state = self._states[model_name]
        loaded = state.reloader.loaded
        experiment_name = variant_name = None
        if loaded:
            experiment_name, variant_name = loaded.experiment.name, loaded.experiment.assign_variant(user_id)
            model = loaded.models[variant_name]
            if loaded.experiment.variants[variant_name].source == "trending":
                job = to_trending_job(job)
        recommendation_id = secrets.token_hex(_RECOMMENDATION_ID_BYTES)
        item_ids: list[str] = []
        try:
            content = await execute(model, job._replace(listed_ids=item_ids))
        finally:
            # A failed request is logged too, with no items. Otherwise a variant that fails more often, as on
            # items that it does not know, would lose exactly the users whom it serves worst.
            state.writer.add_impression(
                Impression(
                    time=get_current_time(),
                    user=user_id,
                    experiment=experiment_name,
                    variant=variant_name,
                    version=model.metadata.model_version,
                    recommendation_id=recommendation_id,
                    item=item_ids,
                )
            )
        members = {
            "recommendation_id": recommendation_id,
            "experiment": experiment_name,
            "variant": variant_name,
        }
        return b"%b,%b" % (content.removesuffix(b"}"), orjson.dumps(members).removeprefix(b"{"))

    async def erase_user(self, user_id: str) -> None:
        """Delete a user's impressions, including those that any worker has queued."""
        states = list(self._states.values())
        if states:  # All models have one location.
            is_logging = any(state.is_logging for state in states)
            erase = partial(states[0].impression_store.erase_user, user_id, is_logging=is_logging)
            await asyncio.get_running_loop().run_in_executor(self._erasure_pool, erase)

    @asynccontextmanager
    async def run_in_background(self, _: object) -> AsyncIterator[None]:
        """Follow the registry for the application's lifespan, and then write the queued impressions."""
        start_periodic_thread(self._poll_experiments, POLL_SECONDS)
        start_periodic_thread(self._delete_expired_impressions, EXPIRY_INTERVAL_SECONDS)
        yield
        for state in self._states.values():
            state.writer.close(FLUSH_TIMEOUT_SECONDS)

    def _poll_experiments(self) -> None:
        for state in self._states.values():
            state.reloader.reload_if_changed()

    def _delete_expired_impressions(self) -> None:
        for state in self._states.values():
            try:
                if state.impression_store.list_files():  # Otherwise the registry need not be read.
                    state.impression_store.delete_expired_files(state.reloader.fetch_experiments())
            except TrailvecError as error:
                _logger.warning("%s", error)

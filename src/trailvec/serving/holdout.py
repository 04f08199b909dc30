"""The variant `trending`: answer any query with best sellers, under the request's own filters."""

from typing import Any, override

from trailvec.model import Model, Result
from trailvec.serving.jobs import QueryJob
from trailvec.serving.payloads import RankRequest, SimilarRequest, TrendingRequest


class _HoldoutRequest(TrendingRequest):
    """Each query is the id that `same`, `different` and `within` compare with, or None."""

    @override
    def execute_queries(self, model: Model, queries: list[Any]) -> list[list[Result]]:
        options = self.get_options()
        return [model.get_trending(item=item_id, **options) for item_id in queries]


def to_trending_job(job: QueryJob) -> QueryJob:
    """Return a job with the same filters and response shape, whose lists ignore the query and the user."""
    request = job.request
    if isinstance(request, TrendingRequest):
        return job
    if isinstance(request, RankRequest):  # With no session, candidates are in order of popularity.
        anonymous_request = request.model_copy(update={"user": None})
        return job._replace(batch_key=("holdout", job.batch_key), request=anonymous_request, queries=[[]])
    options = {
        name: value for name, value in request.get_options().items() if name in TrendingRequest.model_fields
    }
    options["k"] = request.k
    if isinstance(request, SimilarRequest):
        item_ids = [None if isinstance(query, list) else query for query in job.queries]
    else:
        item_ids = list(map(_find_last_item, job.queries))
    return job._replace(
        batch_key=("holdout", job.batch_key),
        request=_HoldoutRequest.model_construct(**options),
        queries=item_ids,
    )


def _find_last_item(query: Any) -> Any:
    """Return the id of the newest event of a session or a history, or None if it has none."""
    if isinstance(query, list):
        return _find_last_item(query[-1]) if query else None
    return query["item"] if isinstance(query, dict) else query

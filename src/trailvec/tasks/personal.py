"""The `personal` task."""

from trailvec.errors import DataError
from trailvec.tasks.base import Task
lazy from trailvec.data import histories
lazy from trailvec.data.cases import Cases, SamplingSpec
lazy from trailvec.data.corpus import Corpus


class PersonalTask(Task):
    """Predict the items of a known user's next session or order from their entire history."""

    name = "personal"
    query_type = "history"
    pair_type = "basket"
    extra_learners = ("ease", "habits", "next_sessions")
    max_training_cases = 20_000
    baselines = ("buy_again", "popularity", "recent_popularity", "ease")
    metric = "ndcg_at_10"
    min_epochs = 6
    defaults = Task.defaults | {"learning_rate": 0.05, "epochs": 10}

    def sample_cases(self, corpus: Corpus, spec: SamplingSpec) -> Cases:
        """Return cases whose query is a user's history and whose targets are the next session's items."""
        return histories.sample_history_cases(corpus, spec)

    def order_sessions(self, corpus: Corpus) -> Corpus:
        """Return `corpus`, ordered by position within each user's history if it has no times."""
        sessions_by_user = histories.group_sessions_by_user(corpus)
        if len(sessions_by_user.values) == len(sessions_by_user):
            raise DataError(
                f"The task {self.name} needs returning users, but no user has two sessions. "
                "Check the user, session and time columns, and session_gap."
            )
        return histories.order_by_history_position(corpus) if corpus.times is None else corpus

    def find_split_boundaries(self, corpus: Corpus) -> tuple[int, int] | None:
        """Return boundaries that hold out each user's last sessions, if `corpus` has no times."""
        return histories.find_last_session_boundaries(corpus) if corpus.times is None else None

"""The state store together with the impression log, so that one call erases a user from both."""

from typing import override

from trailvec.data.id_map import ItemId
from trailvec.experiments.impressions import ImpressionStore
from trailvec.settings import Settings
from trailvec.state import StateStore
from trailvec.state.live_events import normalize_user_id


class UserDataStore(StateStore):
    """A `StateStore` whose erasure also covers the impression log that `settings.impressions` locates."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._impression_store = ImpressionStore.from_settings(settings)

    @override
    def erase_user(self, user: ItemId) -> None:
        """Delete the history and the impressions of the user with this id."""
        super().erase_user(user)
        self._impression_store.erase_user(normalize_user_id(user))

"""The models of one worker, by name. Each follows its own alias or directory."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException

from trailvec.serving.reloading import ModelReloader


class ServedModels:
    """Routes a request's `model` field to a loaded model.

    Attributes:
        reloaders: Each model's reloader, by name.
        default_name: The first name, which serves the requests that name no model.
    """

    def __init__(self, reloaders: Mapping[str, ModelReloader]) -> None:
        self.reloaders = reloaders
        self.default_name = next(iter(reloaders))

    @property
    def default_version(self) -> int | None:
        """The default model's version number, if it is registered."""
        return self.reloaders[self.default_name].version

    def get_reloader(self, name: str | None) -> ModelReloader:
        """Return a model's reloader, or raise an HTTPException with status 404.

        Args:
            name: The model's name, or None for the default model.
        """
        reloader = self.reloaders.get(self.default_name if name is None else name)
        if reloader is None:
            names = ", ".join(self.reloaders)
            raise HTTPException(404, f"Unknown model {name!r:.80}. This server has: {names}.")
        return reloader

    def find_problem(self) -> str | None:
        """Return the first reason why a model cannot be reloaded, or None."""
        return next((reloader.problem for reloader in self.reloaders.values() if reloader.problem), None)

    def reload_if_changed(self) -> None:
        """Switch each model to the version that its reference names now."""
        for reloader in self.reloaders.values():
            reloader.reload_if_changed()

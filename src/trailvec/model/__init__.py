"""The trained model: its queries, storage and exports. Only a query to a trained ranker imports numba."""

from trailvec.model.model import Model
from trailvec.model.results import Result

__all__ = ["Model", "Result"]

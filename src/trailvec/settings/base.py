"""The base class of the setting groups."""

from pydantic import BaseModel, ConfigDict


class SettingsGroup(BaseModel):
    """An immutable group of settings that rejects unknown names.

    A subclass's docstring is its heading, and each field's docstring its description, in --help and the docs.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

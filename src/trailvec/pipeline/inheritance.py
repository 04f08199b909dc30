"""The stored rules and catalogue that a new version inherits until the user replaces or removes them."""

from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.corpus import Corpus
from trailvec.data.id_map import IdList
from trailvec.data.ragged import find_indices
from trailvec.errors import ArtifactError
from trailvec.model import Model
from trailvec.model.catalog.table import to_input_catalog
from trailvec.pipeline.catalog_inputs import CatalogInputs, read_catalog_inputs
from trailvec.pipeline.champion import ChampionLocation
from trailvec.ranking.attributes import ATTRIBUTE_PREFIX
from trailvec.ranking.content import EMBEDDING_COLUMN
from trailvec.ranking.products import PRODUCT_COLUMN
from trailvec.registry.versions import PASSED_STATUS, ModelRegistry
from trailvec.settings import Settings
from trailvec.settings.inheritance import drop_default_values, get_default_values

_RULE_SETTINGS = ("active_within", "min_events")
"""Like `denied`, these persist after a rollback of the version that introduced them."""
_CHAMPION_SETTINGS = ("unknown", "inferred_share", "index", "index_recall")
"""These are inherited from the champion only."""
_CATALOG_SETTINGS = {name for name in Settings.model_fields if name.startswith("catalog")}
_RELEASED_STATUSES = (PASSED_STATUS, "promoted", "held")


def inherit_rules(
    registry: ModelRegistry, champion: ChampionLocation, settings: Settings, explicit_names: Set[str]
) -> tuple[Settings, CatalogInputs]:
    """Return the settings and catalogue inputs, with stored values for those that the user did not set.

    A file is read only if the user names it: an inherited `catalog` or `denied` comes from a stored model.

    Args:
        registry: The model's registry.
        champion: The run's champion, which may be absent or corrupt.
        settings: The run's settings.
        explicit_names: The settings that the user set. "" removes `catalog`, `denied` or `min_events`.
    """
    inherited_files = {name: None for name in ("catalog", "denied") if name not in explicit_names}
    supplied_inputs = read_catalog_inputs(settings.model_copy(update=inherited_files))
    champion_model = Model.open(champion.directory) if champion.directory else None
    sources = list(_iter_rule_sources(registry, champion, champion_model))
    defaults = get_default_values()
    values: dict[str, Any] = {}
    notes = []
    for source in sources:
        recorded = drop_default_values(source.metadata.settings)
        names = _RULE_SETTINGS + _CHAMPION_SETTINGS if source is champion_model else _RULE_SETTINGS
        for name in names:
            if name in recorded and name not in explicit_names and name not in values:
                values[name] = recorded[name]
                notes.append(_describe_inheritance(source, name, f"{name}={recorded[name]}", defaults[name]))

    denied = supplied_inputs.denied
    if "denied" not in explicit_names:
        denied_ids: set[str] = set()
        for source in sources:
            if added_ids := set(source.rules.denied) - denied_ids:
                denied_ids |= added_ids
                values.setdefault("denied", source.metadata.settings.get("denied"))
                subject = f"list of {len(added_ids):,} denied ids"
                notes.append(_describe_inheritance(source, "denied", subject))
        denied = IdList(tuple(sorted(denied_ids)))

    catalog, catalog_note = supplied_inputs.catalog, None
    if "catalog" not in explicit_names and champion_model and champion_model.catalog is not None:
        catalog = _recover_catalog(champion_model.catalog, champion_model.vocabulary)
        catalog_note = _describe_inheritance(champion_model, "catalog", "catalogue")
        recorded = champion_model.metadata.settings
        values |= {name: recorded[name] for name in _CATALOG_SETTINGS & (recorded.keys() - explicit_names)}
    return settings.with_changes(**values), CatalogInputs(catalog, denied, tuple(notes), catalog_note)


def drop_unrelated_catalog(catalog_inputs: CatalogInputs, corpus: Corpus) -> CatalogInputs:
    """Return `catalog_inputs` without an inherited catalogue that has none of the items in `corpus`."""
    if catalog_inputs.catalog is None or catalog_inputs.catalog_note is None:
        return catalog_inputs
    if (find_indices(corpus.vocabulary["item"], catalog_inputs.catalog.column(0)) >= 0).any():
        return catalog_inputs
    return replace(catalog_inputs, catalog=None, catalog_note=None)


def _recover_catalog(catalog: pa.Table, vocabulary: pa.Table) -> pa.Table:
    """Return a stored catalogue as an input table, without the rows that only the log supplied.

    A stored catalogue starts with a row for each item of `vocabulary`. An item that the user's catalogue
    never listed would otherwise be recommended as a cold-start item once its events leave the log.
    """
    learned_rows = catalog.slice(0, len(vocabulary))
    log_labels = vocabulary["label"].fill_null("")
    is_listed = pc.not_equal(learned_rows["label"].fill_null(""), log_labels).to_numpy()
    for name in learned_rows.column_names:
        if name.startswith(ATTRIBUTE_PREFIX):
            value_counts = pc.list_value_length(learned_rows[name]).fill_null(0).to_numpy()
            is_listed = is_listed | (value_counts > 0)
        elif name == EMBEDDING_COLUMN:
            vectors = pc.list_flatten(learned_rows[name]).to_numpy().reshape(len(learned_rows), -1)
            is_listed = is_listed | vectors.any(axis=1)
        elif name == PRODUCT_COLUMN:
            is_listed = is_listed | learned_rows[name].is_valid().to_numpy()
    if not is_listed.any():  # The catalogue only repeats the log's labels.
        return to_input_catalog(catalog)
    cold_start_count = len(catalog) - len(learned_rows)
    return to_input_catalog(catalog.filter(np.append(is_listed, np.ones(cold_start_count, bool))))


def _iter_rule_sources(
    registry: ModelRegistry, champion: ChampionLocation, champion_model: Model | None
) -> Iterator[Model]:
    """Yield the newest released version if the champion is older or corrupt, and then the champion.

    That version was rolled back or held by a pin, and neither of those removes a rule. A rejected version or
    a challenger counts only if it has been the champion.
    """
    former_champions = registry.list_former_champions()
    for version in registry.list_versions():
        if champion_model and version.number == champion.number:
            break
        if version.tags.get("gate") in _RELEASED_STATUSES or version.number in former_champions:
            with suppress(ArtifactError):
                yield Model.open(registry.fetch_model_directory(version))
                break
    if champion_model:
        yield champion_model


def _describe_inheritance(source: Model, name: str, subject: str, default: object = None) -> str:
    """Return a note that names what is inherited, and the flag that resets the setting `name`."""
    flag = f"--{name.replace('_', '-')} {default or '""'}"
    return f"Version {source.metadata.model_version}'s {subject} stays in force. {flag} removes it."

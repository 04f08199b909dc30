"""The inputs that describe items apart from behaviour: the catalogue and the denied ids."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

import pyarrow as pa

from trailvec.data.corpus import Corpus
from trailvec.data.id_map import IdList
from trailvec.data.ordering import order_for_evaluation, select_sessions_since
from trailvec.errors import SettingsError
from trailvec.evaluation.holdout import evaluate_holdout_model
from trailvec.evaluation.ranker_training.content_weights import fit_content_weights
from trailvec.model import Model
from trailvec.model.catalog.normalization import normalize_catalog
from trailvec.model.catalog.table import align_catalog, extract_item_ids
from trailvec.model.finalization import finalize_model, strip_catalog_weights
from trailvec.ranking.content import EMBEDDING_COLUMN
from trailvec.ranking.products import PRODUCT_COLUMN
from trailvec.settings import Settings
lazy from trailvec.ingest import read_table
lazy from trailvec.ingest.tables import read_catalog_table

MAX_HOLDOUT_NEW_ITEMS = 40_000
"""Every case scores every item with no events, so a holdout model gets a sample of this many, or of as many
as it has learned. The sample fills the same fraction of slots, and so displaces as many learned items."""
_ID_LIST_SUFFIXES = ("", ".txt", ".csv", ".tsv")
"""A local `denied` file with one of these suffixes has one id on each line. Any other is read as a table."""


@dataclass(frozen=True)
class CatalogInputs:
    """A run's supplied or inherited catalogue and denied ids.

    Attributes:
        catalog: The normalized catalogue, or a stored one from `to_input_catalog`.
        denied: The ids that no list may contain.
        rule_notes: One sentence for each inherited rule.
        catalog_note: A sentence, if `catalog` is inherited.
    """

    catalog: pa.Table | None = None
    denied: IdList = field(default_factory=IdList)
    rule_notes: tuple[str, ...] = ()
    catalog_note: str | None = None

    @property
    def notes(self) -> list[str]:
        """All sentences on what was inherited."""
        return [*self.rule_notes, self.catalog_note] if self.catalog_note else [*self.rule_notes]

    def attach_to_corpus(self, corpus: Corpus, settings: Settings) -> Corpus:
        """Return the corpus with its items' catalogue rows, which training uses as side information.

        Args:
            corpus: The sessions.
            settings: Names the catalogue's columns.
        """
        if self.catalog is None:
            return corpus
        catalog = _align_to_vocabulary(self.catalog, corpus.vocabulary, settings)
        column_names = [
            name for name in catalog.column_names if name not in (EMBEDDING_COLUMN, PRODUCT_COLUMN)
        ]
        return replace(corpus, catalog=catalog.select(column_names))

    def digest(self) -> str:
        """Return the SHA-256 of the denied ids and the catalogue's content."""
        header = json.dumps(
            [self.denied, self.catalog and self.catalog.schema.to_string(truncate_metadata=False)]
        )
        digest = hashlib.sha256(header.encode())
        for batch in self.catalog.to_batches() if self.catalog else ():
            digest.update(batch.serialize())
        return digest.hexdigest()


def read_catalog_inputs(settings: Settings) -> CatalogInputs:
    """Return `settings.catalog` and `settings.denied`, read and validated. Call it before training."""
    catalog = normalize_catalog(read_catalog_table(settings), settings).table if settings.catalog else None
    return CatalogInputs(catalog, _read_denied_ids(settings))


def validate_rule_settings(corpus: Corpus, settings: Settings) -> None:
    """Raise SettingsError if `settings.active_within` is a duration and `corpus` has no times."""
    if isinstance(settings.active_within, timedelta) and corpus.times is None:
        raise SettingsError("active_within needs times, and these sessions have none. Set it to auto.")


def evaluate_with_catalog(
    catalog_inputs: CatalogInputs,
    holdout_model: Model,
    corpus: Corpus,
    settings: Settings,
    max_test_cases: int | None = None,
) -> Model:
    """Finalize a holdout model as the deployed one will be, and evaluate it on its test period.

    Args:
        catalog_inputs: The catalogue and denied ids to apply.
        holdout_model: A model from before its refit, with its rankers.
        corpus: All sessions, including the holdout period.
        settings: The rules and evaluation settings.
        max_test_cases: As for `evaluate_holdout_model`.

    Returns:
        The finalized model, with fitted content weights and the new report in its metadata.
    """
    model, learned_count = holdout_model, len(holdout_model.vocabulary)
    corpus = order_for_evaluation(corpus, settings.resolved_task, settings.seed)
    if catalog_inputs.catalog is not None:
        catalog = _align_to_vocabulary(catalog_inputs.catalog, model.vocabulary, settings)
        # The content weights depend only on the learned items' rows, which a refresh often retains.
        if model.catalog is None or not model.catalog.slice(0, learned_count).equals(catalog):
            model = replace(
                model, rankers=strip_catalog_weights(model.rankers), catalog=catalog, inferred=None
            )
            model = replace(model, rankers=fit_content_weights(model, corpus, settings))
    model = finalize_model(
        model,
        settings.model_copy(update={"index": "exact"}),
        catalog_inputs.catalog,
        catalog_inputs.denied,
        corpus,
        max_new_items=max(MAX_HOLDOUT_NEW_ITEMS, learned_count),
    )
    # This frees the reordered copy of all sessions before the search tables are built.
    validation_start = model.metadata.report.validation_start or 0
    corpus = select_sessions_since(corpus, settings.resolved_task, validation_start)
    return evaluate_holdout_model(model, corpus, settings, max_test_cases)


def _read_denied_ids(settings: Settings) -> IdList:
    denied = settings.denied or ()
    if not isinstance(denied, str):
        return IdList(denied)
    if "://" not in denied and Path(denied).suffix.lower() in _ID_LIST_SUFFIXES:
        return IdList.from_file(Path(denied))
    return IdList(tuple(extract_item_ids(read_table(denied, settings), settings)))


def _align_to_vocabulary(catalog: pa.Table, vocabulary: pa.Table, settings: Settings) -> pa.Table:
    """Return one catalogue row for each item of the vocabulary, in its order, and no other row."""
    return align_catalog(catalog, vocabulary, settings).slice(0, len(vocabulary))

"""Rendering of the report's templates. Jinja escapes all text, and the page's scripts never write HTML."""

from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path

from jinja2 import Environment, FileSystemBytecodeCache, PackageLoader
lazy from plotly.offline import get_plotlyjs

from trailvec.data.corpus import Corpus
from trailvec.evaluation.list_differences import find_list_differences
from trailvec.ingest.report import DROP_REASONS
from trailvec.model import Model
from trailvec.model.metadata import ModelMetadata
from trailvec.report import summaries
from trailvec.report.charts import build_chart_data, compute_untrained_loss
from trailvec.report.context import ComparisonContext, RegistryStatus
from trailvec.report.explorer import ExplorerData, build_explorer_data, serialize_for_script
from trailvec.report.next_steps import choose_next_step
from trailvec.utils.filesystem import get_user_cache_directory, write_atomically


def write_report(
    model: Model,
    path: str | PathLike[str],
    registry_status: RegistryStatus | None = None,
    comparison: ComparisonContext | None = None,
    sessions: Corpus | None = None,
    explorer: ExplorerData | None = None,
) -> None:
    """Write a model's report. A section whose data the model lacks, such as an evaluation, says so.

    Args:
        model: The model that the page is about.
        path: The HTML file to write.
        registry_status: The version's state in the registry. Without it, the page shows the gate's decision.
        comparison: Another model to compare with, in place of the previous champion.
        sessions: The model's training sessions, for the co-occurrence counts that it does not store.
        explorer: The result of `build_explorer_data` for these arguments, if it is already computed.
    """
    metadata = model.metadata
    if comparison:
        report = comparison.report
        previous_metadata: ModelMetadata | None = comparison.other.metadata
        named_models = zip(comparison.names, (model, comparison.other), strict=True)
        # A shallow copy has its own retriever, so the search tables are freed afterwards.
        changed_lists = find_list_differences({name: (replace(side), None) for name, side in named_models})
    else:
        report = metadata.report
        previous_metadata = registry_status.previous if registry_status else None
        changed_lists = metadata.audit.changed_lists if metadata.audit else []
    template = _get_template_environment().get_template("report.html")
    page = template.render(
        model=model,
        metadata=metadata,
        report=report,
        registry_status=registry_status,
        comparison=comparison,
        next_step=choose_next_step(metadata, registry_status, comparison),
        changed_lists=changed_lists,
        previous_metadata=previous_metadata,
        learned_count=len(model.vocabulary),
        inferred_count=len(model.inferred.input_vectors) if model.inferred else 0,
        untrained_loss=compute_untrained_loss(metadata),
        explorer=explorer or build_explorer_data(model, comparison, sessions),
        charts=serialize_for_script(build_chart_data(model, report)).decode(),
        plotly=get_plotlyjs(),
    )
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")


@cache
def _get_template_environment() -> Environment:
    loader = PackageLoader("trailvec.report", "templates")
    bytecode_cache = FileSystemBytecodeCache(str(get_user_cache_directory()), "template-%s.cache")
    environment = Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, bytecode_cache=bytecode_cache
    )
    environment.globals |= {"summaries": summaries, "drop_reasons": DROP_REASONS}
    environment.filters |= {"number": "{:,}".format, "percent": _format_percentage}
    return environment


def _format_percentage(fraction: float | None, decimals: int = 1) -> str:
    return "n/a" if fraction is None else f"{fraction:.{decimals}%}"

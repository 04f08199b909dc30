"""The Catalogue section of `inspect`."""

from trailvec.cli.tables import format_section, format_table
from trailvec.model.catalog.summary import CatalogSummary


def format_catalog_summary(summary: CatalogSummary) -> list[str]:
    """Return the lines that show a catalogue's sizes, its columns' roles and types, and any warnings."""
    counts = [f"{summary.items:,} items"]
    if summary.products < summary.items:
        counts.append(f"variations of {summary.products:,} products")
    if summary.logged_items is not None:
        counts.append(f"{summary.logged_items:,} in the log")
    if summary.totals_rows:
        counts.append(f"totals rows dropped: {summary.totals_rows:,}")
    roles = {"item": summary.item, "label": summary.label, "parent": summary.parent}
    rows = [
        (name, column.type, f"{column.filled_rows:,}", ", ".join(f"{text!r:.30}" for text in column.examples))
        for name, column in summary.columns.items()
    ]
    lines = [
        ", ".join(counts),
        ", ".join(f"{role}={name}" for role, name in roles.items() if name),
        *(format_table(("column", "type", "rows", "examples"), rows).split("\n") if rows else ()),
        *summary.warnings,
    ]
    return format_section("Catalogue", lines)

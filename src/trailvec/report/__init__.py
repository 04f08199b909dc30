"""The report: one self-contained HTML page about a model."""

from trailvec.report.context import ComparisonContext, RegistryStatus
from trailvec.report.page import write_report

__all__ = ["ComparisonContext", "RegistryStatus", "write_report"]

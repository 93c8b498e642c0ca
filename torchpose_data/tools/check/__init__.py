"""`check`: validate every record of a dataset before training."""

from .checker import check
from .report import CheckReport, SplitReport

__all__ = ["CheckReport", "SplitReport", "check"]

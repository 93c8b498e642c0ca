"""`export`: samples as Caffe's blobs, in files or in memory, and back."""

from .blobs import to_blobs
from .reader import Export, read_export
from .writer import ExportReport, export

__all__ = ["Export", "ExportReport", "export", "read_export", "to_blobs"]

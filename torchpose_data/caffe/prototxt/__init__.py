"""`import-prototxt` and `export-prototxt`: between Caffe's data layers and experiments."""

from .exporter import ExportedLayers, export_prototxt
from .importer import ImportedNet, import_prototxt

__all__ = ["ExportedLayers", "ImportedNet", "export_prototxt", "import_prototxt"]

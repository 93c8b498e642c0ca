"""Imports have no cycle and follow the layer order; heavy libraries load on first use."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import torchpose_data

PACKAGE = Path(torchpose_data.__file__).parent
# A module belongs to the layer that is its longest prefix, and imports no later layer.
LAYERS = """version core storage skeleton images samples rendering caffe.formats annotations sources
caffe.sources caffe.resampling crops inference.kernels codecs loading datasets
caffe.datasets inference evaluation experiment tools caffe tools.demo cli __init__""".split()


def get_layer_index(module):
    matches = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    return LAYERS.index(max(matches, key=len))


def iterate_imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_layers_import_only_earlier_layers():
    violations = [
        (module, name)
        for path in PACKAGE.rglob("*.py")
        for module in [".".join(path.relative_to(PACKAGE).with_suffix("").parts)]
        for name in iterate_imports(path)
        if name.startswith("torchpose_data.")
        and get_layer_index(name.partition(".")[2]) > get_layer_index(module)
    ]
    assert violations == []


@pytest.mark.slow
def test_package_import_loads_no_optional_heavy_library():
    program = "import sys, torchpose_data; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"albumentations", "google.protobuf", "h5py", "pycocotools", "triton", "typer"}
    assert not heavy & set(loaded)

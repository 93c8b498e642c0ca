"""Shared steps for converting a layer's block to the settings of one split."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from ...core.errors import DataError
from ...experiment.tree import normalize_path
from ..formats.prototxt import schema
from ..formats.prototxt.net import Block, DataLayer


class LayerReader:
    """Collects the `dataset` and `loader` settings, and the `lines` that they came from.

    Args:
        roots: the directories in which Caffe may have run, the likeliest first.
        output_directory: where the experiment is written. Relative paths are rebased to it.
    """

    def __init__(self, layer: DataLayer, roots: list[Path], output_directory: Path) -> None:
        self.layer = layer
        self.block = layer.block
        self._output_directory = output_directory
        self._roots = roots
        self._root = roots[0]
        self.kind = layer.kind  # of the layer that this one acts as
        self.dataset: dict[str, Any] = {}
        self.loader: dict[str, Any] = {}
        self.lines: dict[str, int] = {}
        self.notes: list[str] = []

    def read_database(self, name: str = "data_param") -> Block:
        database = self.block[name]
        self.find_root(database, "source", database.get_required("source"))
        self.copy_fields(database, {"source": schema.PATH})
        self.read_batch_size(database, "batch_size")
        if "prefetch" in database:
            self.loader["prefetch"] = database["prefetch"]
            self.lines |= database.get_lines(self.loader)
        backend = database["backend"]
        if backend == "LEVELDB" or os.path.exists(self.source / "CURRENT"):
            raise database.make_error(
                "backend",
                "the source is a LevelDB, which is not read here; make it again with "
                "`convert_imageset --backend lmdb`, and write `backend: LMDB`",
            )
        if backend is None:
            self.add_note(database, None, "no backend is given; assuming LMDB, not Caffe's LEVELDB")
        return database

    def copy_fields(self, block: Block, specs: Mapping[str, schema.Spec]) -> None:
        """Copy these fields, or caffe.proto's defaults for them, into the settings."""
        for key, spec in specs.items():
            if (value := block[key]) not in (None, "", []):
                is_path = spec is schema.PATH
                self.dataset[key] = self.resolve_path(block, key, value) if is_path else value
            elif spec.default is not None:
                self.dataset[key] = value  # an empty one, which validation rejects
        self.lines |= block.get_lines(specs)

    def read_batch_size(self, block: Block, key: str) -> None:
        self.loader["batch_size"] = block.get_required(key)
        self.lines["batch_size"] = block.get_lines([key])[key]

    def find_root(self, block: Block, key: str, source: str) -> None:
        """Find Caffe's working directory, which its paths are relative to."""
        matches = [root for root in self._roots if os.path.exists(_join_path(root, source))]
        self._root = next(iter(matches), self._root)
        self.source = _join_path(self._root, source)
        if len({os.path.realpath(_join_path(root, source)) for root in matches}) > 1:
            chosen = f"the one in {self._root} is used; --root chooses another"
            self.add_note(block, key, f"{source} is in several directories, and {chosen}")

    def resolve_path(self, block: Block, key: str, text: str) -> str:
        path = _join_path(self._root, text)
        if not os.path.exists(path):
            hint = "correct it, or name the directory that Caffe ran in with --root"
            self.add_note(block, key, f"{path} does not exist; {hint}")
        return self.rebase_path(text)

    def rebase_path(self, text: str) -> str:
        """Return a prototxt path as the experiment must store it."""
        path = _join_path(self._root, text)
        if PureWindowsPath(text).anchor:  # absolute, on either system
            return path.as_posix()
        relative = Path(os.path.relpath(normalize_path(path), self._output_directory)).as_posix()
        return f"./{relative}" if relative.startswith("~") else relative

    def find_images(self, key: str, read: Callable[[Path], Any]) -> None:
        """Caffe resolves a list's paths from its working directory; datasets, from the list's."""
        source = self.source
        with suppress(DataError, OSError):
            first = read(source).paths[0] if os.path.isfile(source) else ""
            in_list, in_root = (os.path.realpath(d / first) for d in (source.parent, self._root))
            if first and (in_list == in_root or os.path.isfile(in_list) > os.path.isfile(in_root)):
                return
        self.dataset[key] = self.rebase_path(".")

    def skip_visualization(self, block: Block, key: str) -> None:
        if block[key]:
            self.add_note(block, key, f"{key} is omitted; use `torchpose-data preview` instead")

    def report_unread(self) -> None:
        block = self.block
        _ = block["name"], block["type"], block["top"], block["phase"]
        records = " for encoded records" * (self.kind != self.layer.kind)
        for line, name in sorted(block.iterate_unread()):
            message = f"Caffe's {self.layer.kind} layer never read {name}{records}"
            self.notes.append(f"{block.file}, line {line}: {message}; it is omitted")

    def add_note(self, block: Block, key: str | None, text: str) -> None:
        self.notes.append(f"{block.get_location(key)}: {text}")


def _join_path(root: Path, text: str) -> Path:
    """Also accepts the backslashes and drives of a prototxt from Windows."""
    if os.path.exists(root / text):
        return root / text
    text = text.replace("\\", "/")
    return Path(text) if PureWindowsPath(text).drive else root / text

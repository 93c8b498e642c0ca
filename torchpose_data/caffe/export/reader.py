"""An export as a PyTorch dataset."""

import operator
from collections.abc import Sequence
from pathlib import Path

import torch

from ...tools.output import resolve_path
from ..formats.exports import STORES
from ..formats.exports.store import read_manifest


def read_export(folder: str | Path) -> "Export":
    """Open a directory that `export` wrote, in any format, as a PyTorch dataset.

    Args:
        folder: the export's directory.

    Returns:
        An `Export`. Each sample is a dict of float32 tensors, with the shapes in `manifest.tops`.

    Example:
        >>> report = tpd.export("demo/openpose.yaml", "stored", samples=4)
        >>> tpd.read_export("stored")[0]["data"].shape
        torch.Size([6, 96, 128])
    """
    return Export(folder)


class Export(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """What `read_export` returns. A sample is a dict with a float32 tensor for each top.

    Attributes:
        folder: where the export is.
        manifest: its `format`, `samples`, `batch_size` and `seed`, and as `tops` the shape of one
            sample of each blob.

    Example:
        >>> report = tpd.export("demo/openpose.yaml", "blobs", samples=2, show=False)
        >>> list(tpd.read_export("blobs")[0])
        ['data', 'label']
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = resolve_path(folder)
        self.manifest = read_manifest(self.folder)
        self._store = STORES[self.manifest.format](self.folder, self.manifest)
        self._store.validate_complete()

    def __repr__(self) -> str:
        return f"<Export of {len(self):,} samples as {self.manifest.format} in {self.folder}>"

    def __len__(self) -> int:
        return self.manifest.samples

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        positions = [range(len(self))[operator.index(index)] for index in indices]
        return [
            {top: torch.from_numpy(values) for top, values in sample.items()}
            for sample in self._store.read(positions)
        ]

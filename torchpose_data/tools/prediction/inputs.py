"""A network's inputs, from a few images at a time."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from ...datasets.unlabelled import ImageDataset
from ...images.reader import ImageRef
from ...loading.batching import Request, plan_samples, render_runs
from ...loading.buffers import as_tensor
from ...samples import Meta
from ...sources.base import Instances, Record


class InputBatch(NamedTuple):
    data: torch.Tensor
    meta: Meta  # `index` and `image_id` count from the start of the images that were rendered


class InputDataset(ImageDataset):
    """Its samples are replaced for each batch, since a new dataset and loader cost milliseconds."""

    def render_inputs(
        self, images: Sequence[ImageRef], boxes: np.ndarray | None = None
    ) -> list[InputBatch]:
        """A batch for each run of equal input sizes. `boxes` has x1, y1, x2, y2 for each image."""
        self._images = images
        self._boxes = boxes
        ((_, samples),) = plan_samples([Request(self, index, 0) for index in range(len(images))])
        batches = []
        for _, group in groupby(samples, lambda sample: sample.view.size):
            run = list(group)
            data = render_runs([(self, run)], run[0].fields, outgoing=False)["data"]
            indices = [sample.index for sample in run]
            matrices = torch.from_numpy(np.array([item.view.matrix for item in run], np.float32))
            meta = Meta(torch.from_numpy(np.array(indices)), indices, matrices.view(-1, 2, 3))
            batches.append(InputBatch(as_tensor(data), meta))
        return batches

    def where(self, index: int) -> str:
        return str(self._images[index])

    def _prefetch(self, indices: list[int]) -> None:
        """`indices` do not refer to the source's records."""

    def _read_record(self, index: int) -> Record:
        image = self.pictures.open(self._images[index])
        height, width = size = image.layout[:2]
        joints = np.zeros((1, len(self.skeleton.stored) if self.skeleton else 0, 3))
        box = np.array([0.0, 0, width, height]) if self._boxes is None else self._boxes[index]
        record = Record(
            self._images[index],
            Instances(joints, box[None]),
            index,
            size,
            origin=self.codec.label_origin,
            opened_image=image,
        )
        return self.crop.prepared(record, index, 0, True)

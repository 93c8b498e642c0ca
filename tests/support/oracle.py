"""Models that return a dataset's targets, and synthetic frames for them to predict."""

import av
import numpy as np
import torch
from torch.utils.data import default_collate

import torchpose_data as tpd

SKELETON = tpd.Skeleton(["snout", "left_ear", "right_ear", "tail"], [("snout", "tail")])
BODY = np.array([[0, -18.0], [-9, -8], [9, -8], [0, 18]])
SIZE = 128


def make_poses(frame_count=6):
    """(frames, 2, 4, 2): two animals that pass each other vertically."""
    steps = np.linspace(0, 1, frame_count)[:, None]
    centres = [np.add((35.3, 30.6), steps * (0, 60)), np.add((90.2, 95.4), steps * (0, -60))]
    return np.stack(centres, 1)[:, :, None] + BODY


def make_images(count, size=SIZE):
    """Noise, so that each input identifies its frame and crop."""
    return list(np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8))


def annotate(images, poses, **options):
    """Instances that are all NaN are left out."""
    poses = [frame[np.isfinite(frame).any((1, 2))] for frame in poses]
    return tpd.Annotations.from_arrays(images, poses, skeleton=SKELETON, **options)


def write_video(path, images):
    """A lossless video of RGB `images`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=10)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = "bgr0"
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


class Oracle:
    """For each input, the targets of the most similar sample of `dataset`."""

    def __init__(self, dataset):
        batch = default_collate([dataset[i] for i in range(len(dataset))])
        self.inputs = batch.data.flatten(1)
        self.outputs = list(batch[1:])
        if isinstance(dataset, tpd.CPMDataset):
            self.outputs = list(dataset.split_label(batch.label)[2:])
        elif isinstance(dataset, tpd.TopDownDataset | tpd.CenterNetDataset):
            self.outputs.pop()  # the loss weights

    def __call__(self, data):
        rows = torch.cdist(data.flatten(1), self.inputs).argmin(1)
        outputs = tuple(output[rows] for output in self.outputs)
        return outputs if len(outputs) > 1 else outputs[0]

"""Compare `predict_poses` with decoding the video alone, using networks that take no time.

    python benchmarks/predict_speed.py LABELS VIDEO [KEY=VALUE...]

Each network returns the targets of the first labelled samples, so decoding and linking have real
peaks to work on. KEY=VALUE sets a setting of the full-image datasets, such as crop_size=384.
"""

import argparse
import time
from functools import partial

import av
import numpy as np
import torch
import yaml

import torchpose_data as tpd


def make_constant_model(*targets):
    return lambda data: [target.expand(len(data), *target.shape) for target in targets]


def decode_video(path):
    """The frame count. This is one thread, as in `predict_poses`."""
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        reformatter = av.video.reformatter.VideoReformatter()
        frames = container.decode(video=0)
        return sum(1 for f in frames if reformatter.reformat(f, format="bgr24").to_ndarray().size)


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("labels")
    parser.add_argument("video")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    pairs = (setting.split("=") for setting in args.settings)
    settings = {key: yaml.safe_load(value) for key, value in pairs}
    torch.set_num_threads(1)
    openpose = tpd.CPMDataset(args.labels, flip_prob=0, **settings)
    centernet = tpd.CenterNetDataset(args.labels, **settings)
    top_down = tpd.TopDownDataset(args.labels, flip_prob=0, crop_size=128)
    bottom_up = make_constant_model(*openpose.split_label(openpose.replay(0).label)[2:])
    centres = make_constant_model(*centernet.replay(0)[1:5])
    crops = make_constant_model(top_down.replay(0).heatmaps)
    cases = {
        "bottom-up": (bottom_up, openpose, None),
        "CenterNet": (centres, centernet, None),
        "CenterNet, then top-down": (lambda data: crops(data)[0], top_down, (centres, centernet)),
    }
    frame_count = decode_video(args.video)
    for name, (model, like, detector) in cases.items():
        run = partial(tpd.predict_poses, model, args.video, like, detector=detector, show=False)
        # The two alternate, because a machine's speed drifts. The first pair loads the kernels.
        pairs = [
            (measure_seconds(decode_video, args.video), measure_seconds(run)) for _ in range(4)
        ]
        decoding_rate, rate = frame_count / np.median(pairs[1:], 0)
        print(f"{name}: {rate:,.0f} frames/s, {rate / decoding_rate:.2f} of {decoding_rate:,.0f}")


if __name__ == "__main__":
    main()

"""Train a small CenterNet, and score its boxes and landmarks. See docs/guides/training.md.

python examples/train_centernet.py demo/centernet.yaml
"""

import torch
from command_line import make_parser, run_script
from network import Network, count_input_channels, get_device
from torch.nn import functional
from training import train_network, validate_network

import torchpose_data as tpd

SAMPLE_COUNT = 24_000
LOGIT_BIAS = -3.0  # added to the centres' logits, so that an untrained network detects nothing


def count_joints(dataset):
    return len(dataset.skeleton.joints) if dataset.skeleton else 0


def split_output(output, joint_count):
    """The centres' logits, xy_offset, wh and pts_offset."""
    sizes = [2, 2, 2 * joint_count]
    logits, *regressions = output.split([output.shape[1] - sum(sizes), *sizes], 1)
    return logits + LOGIT_BIAS, *regressions


def convert_output(output, joint_count):
    """The decoder's arguments."""
    logits, *regressions = split_output(output, joint_count)
    return logits.sigmoid(), *regressions


def compute_focal_loss(logits, centermap):
    """CenterNet's: a miss counts less the nearer it is to a true centre."""
    probability = logits.sigmoid()
    at_centre = (1 - probability) ** 2 * functional.logsigmoid(logits)
    elsewhere = (1 - centermap) ** 4 * probability**2 * functional.logsigmoid(-logits)
    return -torch.where(centermap == 1, at_centre, elsewhere).sum()


def compute_loss(dataset, network, targets):
    """Per object. `mask` marks the centres, and then each labelled landmark."""
    logits, xy_offset, wh, pts_offset = split_output(network(targets.data), count_joints(dataset))
    centres, landmarks = targets.mask[:, :1], targets.mask[:, 1:].repeat_interleave(2, 1)
    boxes = centres * ((xy_offset - targets.xy_offset).abs() + (wh - targets.wh).abs())
    points = landmarks * (pts_offset - targets.pts_offset).abs() / max(landmarks.shape[1], 1)
    total = compute_focal_loss(logits, targets.centermap) + boxes.sum() + 4 * points.sum()
    return total / centres.sum().clamp(min=1)


def decode_batch(dataset, network, data, meta):
    return tpd.decode_boxes(dataset, *convert_output(network(data), count_joints(dataset)), meta)


def main(experiment, args):
    loader = experiment.loader("train", endless=True, device=get_device())
    dataset = loader.dataset
    outputs = dataset.num_classes + 4 + 2 * count_joints(dataset)
    network = Network(outputs, dataset.settings.stride, inputs=count_input_channels(dataset))
    train_network(network, loader, compute_loss, args, SAMPLE_COUNT, description=dataset.describe())
    # At a fixed scale, only the test phase gives full images, and their sizes may differ.
    validate_network(network, experiment, decode_batch, args.out, phase="test", batch_size=1)


if __name__ == "__main__":
    run_script(main, make_parser(__doc__), tpd.CenterNetDataset)

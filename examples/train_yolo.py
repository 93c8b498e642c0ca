"""Train Ultralytics' yolo11n-pose with its own loss, then score it. See docs/guides/one-stage.md.

python examples/train_yolo.py demo/train.json crop_size=192
"""

import os

import torch
from command_line import make_parser, run_script
from network import count_input_channels, get_device
from torchvision.ops import batched_nms, box_convert
from training import train_network, validate_network

import torchpose_data as tpd

SAMPLE_COUNT = 24_000
MIN_SCORE = 0.001
NMS_IOU = 0.7
MAX_DETECTIONS = 100


def create_network(dataset):
    """The untrained network, with the hyperparameters that its loss reads."""
    os.environ.setdefault("YOLO_OFFLINE", "1")  # read on import: no update check, no analytics
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import PoseModel

    if dataset.skeleton is None:
        raise tpd.ConfigError(f"{dataset.source_name} has no joints, which a pose network needs")
    arguments = {
        "ch": count_input_channels(dataset),
        "nc": dataset.num_classes,
        "data_kpt_shape": (len(dataset.skeleton.joints), 3),
    }
    network = PoseModel("yolo11n-pose.yaml", verbose=False, **arguments)
    network.args = get_cfg()
    network.arguments = arguments
    return network


def compute_loss(dataset, network, batch):
    """Given a mapping, the network returns the terms of its loss, summed over the batch."""
    terms, _ = network(tpd.flatten_instances(batch))
    return terms.sum() / len(batch.data)


def decode_batch(dataset, network, data, meta):
    rows = network(data)[0].transpose(1, 2)  # for each anchor: a box, class scores and joints
    size = data.new_tensor(data.shape[:1:-1])
    boxes = rows[..., :4] / size.repeat(2)
    scores, classes = rows[..., 4 : 4 + dataset.num_classes].max(2)
    joints = rows[..., 4 + dataset.num_classes :].unflatten(2, (-1, 3)).clone()
    joints[..., :2] /= size
    is_selected = torch.zeros_like(scores, dtype=torch.bool)
    for sample, corners in enumerate(box_convert(boxes, "cxcywh", "xyxy")):
        selected = batched_nms(corners, scores[sample], classes[sample], NMS_IOU)
        is_selected[sample, selected[:MAX_DETECTIONS]] = True
    scores = scores * (is_selected & (scores > MIN_SCORE))
    return tpd.decode_instances(dataset, boxes, scores, joints, classes, meta)


def main(experiment, args):
    loader = experiment.loader("train", endless=True, device=get_device())
    network = create_network(loader.dataset)
    train_network(network, loader, compute_loss, args, SAMPLE_COUNT)
    validate_network(network, experiment, decode_batch, args.out)


if __name__ == "__main__":
    run_script(main, make_parser(__doc__), tpd.InstanceDataset)

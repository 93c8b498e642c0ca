"""Train a top-down network on one box a sample, and score it. See docs/guides/training.md.

  python examples/train_topdown.py my_deeplabcut_project val_fraction=0.2
  python examples/train_topdown.py person_keypoints_train2017.json --backbone resnet18.a1_in1k
  torchrun --standalone --nproc-per-node 2 examples/train_topdown.py demo/animals_topdown.yaml

Run again after an interruption, it resumes from its last checkpoint.
"""

from importlib.util import find_spec

from command_line import make_parser, run_script
from network import Network, count_input_channels, get_device
from training import train_network, validate_network

import torchpose_data as tpd

SAMPLE_COUNT = 8_000
PRETRAINED_SAMPLE_COUNT = 2_400


def compute_loss(dataset, network, batch):
    """Squared error per cell. The weight is 0 for a joint that is unlabelled or out of the crop."""
    errors = ((network(batch.data) - batch.heatmaps) ** 2).mean((2, 3))
    return (batch.weights * errors).sum(1).mean()


def decode_batch(dataset, network, data, meta):
    return tpd.decode_joints(dataset, network(data), meta)


def main(experiment, args):
    if args.backbone and not find_spec("timm"):
        raise tpd.ConfigError("--backbone needs timm; run `pip install timm`")
    loader = experiment.loader("train", endless=True, device=get_device())  # shards by rank
    dataset = loader.dataset
    if "heatmaps" not in dataset.fields:
        raise tpd.ConfigError("this network gives heatmaps; set target to udp, msra or dark")
    inputs = count_input_channels(dataset)
    network = Network(
        len(dataset.skeleton.joints), dataset.codec.settings.stride, args.backbone, inputs=inputs
    )
    sample_count = PRETRAINED_SAMPLE_COUNT if args.backbone else SAMPLE_COUNT
    train_network(network, loader, compute_loss, args, sample_count, description=dataset.describe())
    validate_network(network, experiment, decode_batch, args.out)


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--backbone", help="a pretrained timm model (default: a small U-Net)")
    run_script(main, parser, tpd.TopDownDataset)

"""Train a heatmap regressor on DataHeatmap's lists, and score it. See docs/guides/training.md.

python examples/train_heatmaps.py demo/heatmap.yaml
"""

from command_line import make_parser, run_script
from network import Network, count_input_channels, get_device
from torch.nn import functional
from training import train_network, validate_network

import torchpose_data as tpd

SAMPLE_COUNT = 6_400


def run_network(dataset, network, data):
    """Heatmaps of the label's size, which need not divide the input's."""
    size = dataset.settings.label_height, dataset.settings.label_width
    return functional.interpolate(network(data), size, mode="bilinear")


def compute_loss(dataset, network, batch):
    return ((run_network(dataset, network, batch.data) - batch.label) ** 2).sum(1).mean()


def decode_batch(dataset, network, data, meta):
    return tpd.decode_joints(dataset, run_network(dataset, network, data), meta)


def main(experiment, args):
    loader = experiment.loader("train", endless=True, device=get_device())
    settings, joints = loader.dataset.settings, loader.dataset.skeleton.joints
    inputs = count_input_channels(loader.dataset)
    network = Network(len(joints), max(settings.outsize // settings.label_height, 1), inputs=inputs)
    train_network(network, loader, compute_loss, args, SAMPLE_COUNT)
    validate_network(network, experiment, decode_batch, args.out)


if __name__ == "__main__":
    run_script(main, make_parser(__doc__), tpd.HeatmapDataset)

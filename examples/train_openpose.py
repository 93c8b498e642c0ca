"""Train a small bottom-up (OpenPose) network, and score it. See docs/guides/training.md.

  python examples/train_openpose.py my_deeplabcut_project val_fraction=0.2
  python examples/train_openpose.py demo/openpose.yaml
  torchrun --standalone --nproc-per-node 2 examples/train_openpose.py demo/openpose.yaml

Run again after an interruption, it resumes from its last checkpoint.
"""

from functools import partial

from command_line import make_parser, run_script
from network import Network, count_input_channels, get_device
from training import train_network, validate_network

import torchpose_data as tpd

SAMPLE_COUNT = 12_000
MAX_PEOPLE = 100


def convert_output(output, joint_count):
    """The decoder's arguments: the network's channels are the fields, then the heatmaps."""
    return output[:, :-joint_count], output[:, -joint_count:]


def compute_loss(dataset, network, batch, paf_weight=1.0):
    """Squared error per cell. The weights are 0 on crowds and on people with no labels."""
    pafs, heatmaps = convert_output(network(batch.data), len(dataset.skeleton.joints))
    targets = dataset.split_label(batch.label)
    paf_errors = targets.paf_weights * (pafs - targets.pafs) ** 2
    # The last heatmap is the background. Learning it too makes the joints' maps less distinct.
    heatmap_errors = targets.heatmap_weights[:, :-1] * (heatmaps - targets.heatmaps[:, :-1]) ** 2
    # Many redundant limbs must not outweigh the heatmaps, which determine the precision.
    paf_factor = paf_weight * min(1, heatmaps.shape[1] / max(len(dataset.skeleton.limbs), 1))
    return (paf_factor * paf_errors.sum(1) + heatmap_errors.sum(1)).mean()


def decode_batch(dataset, network, data, meta, max_people):
    outputs = convert_output(network(data), len(dataset.skeleton.joints))
    return tpd.decode_people(dataset, *outputs, meta, max_people=max_people)


def fit_network(experiment, args):
    loader = experiment.loader("train", endless=True, device=get_device())  # shards by rank
    description = loader.dataset.describe()
    inputs = count_input_channels(loader.dataset)
    network = Network(loader.dataset.num_parts, loader.dataset.settings.stride, inputs=inputs)
    loss = partial(compute_loss, paf_weight=args.paf_weight)
    train_network(network, loader, loss, args, SAMPLE_COUNT, description=description)
    return network, 1 if description["statistics"]["max_instances"] == 1 else MAX_PEOPLE


def score_network(experiment, network, max_people, output_directory):
    decode = partial(decode_batch, max_people=max_people)
    # The test phase gives each image once, uncropped. An LMDB's images may differ in size.
    return validate_network(
        network, experiment, decode, output_directory, phase="test", batch_size=1
    )


def omit_unneeded_fields(experiment):
    """A single instance without limbs needs no grouping, and fields would cost it precision."""
    dataset = experiment.dataset("train")
    skeleton = dataset.skeleton
    is_default = dataset.settings.num_parts is None and skeleton.limbs == skeleton.extra_limbs
    if is_default and dataset.describe()["statistics"]["max_instances"] == 1:
        return experiment.with_overrides({"num_parts": len(skeleton.joints)})
    return experiment


def main(experiment, args):
    experiment = omit_unneeded_fields(experiment)
    score_network(experiment, *fit_network(experiment, args), args.out)


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--paf-weight", type=float, default=1.0, help="of the fields in the loss")
    run_script(main, parser, tpd.CPMDataset, tpd.CPMLmdbDataset)

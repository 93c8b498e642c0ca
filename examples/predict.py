"""Run a trained network on a video or images, and write tracks. See docs/guides/prediction.md.

python examples/predict.py runs/mice_openpose video.mp4
python examples/predict.py runs/mice_topdown video.mp4 --detector runs/mice_openpose
"""

import argparse
import pickle
import sys
from pathlib import Path

import torch
import train_centernet
import train_openpose
from drawing import draw_tracks
from network import Network, get_device

import torchpose_data as tpd


def load_run(directory):
    """The (model, description) of a training script's checkpoint."""
    saved = torch.load(directory / "checkpoint.pt", map_location="cpu", weights_only=True)
    like = saved["description"]
    network = Network(**saved["architecture"], pretrained=False)
    network.load_state_dict(saved["network"])
    network.to(get_device()).eval()
    script = {"openpose": train_openpose, "centernet": train_centernet}.get(like["codec"]["name"])
    if script is None:  # the network's output is the decoder's argument
        return network, like
    joint_count = len(like["skeleton"]["joints"]) if like["skeleton"] else 0
    return lambda data: script.convert_output(network(data), joint_count), like


def main(args):
    model, like = load_run(args.run)
    detector = args.detector and load_run(args.detector)
    options = {"detector": detector, "max_instances": args.instances, "device": get_device()}
    batch_size = 16 if torch.cuda.is_available() else 4  # large activations are slow on a CPU
    predictions = tpd.predict_poses(model, args.source, like, batch_size=batch_size, **options)
    path = args.out or args.run / f"{args.source.stem}.csv"
    print(predictions, "saved to", tpd.write_predictions(predictions, path))
    draw_tracks(predictions).save(args.run / f"{args.source.stem}_tracks.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="a training script's output directory")
    parser.add_argument("source", type=Path, help="a video, an image or a directory of images")
    parser.add_argument("--detector", type=Path, help="the run that finds a top-down run's boxes")
    parser.add_argument("--instances", type=int, help="the number of animals (default: any)")
    parser.add_argument("--out", type=Path, help=".csv, .slp or .json (default: RUN/SOURCE.csv)")
    try:
        main(parser.parse_args())
    except (tpd.ConfigError, tpd.DataError, OSError, pickle.UnpicklingError) as error:
        sys.exit(f"error: {error}")

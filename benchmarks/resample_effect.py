"""Train the OpenPose example under resample="fast" and "caffe", and compare what it learns.

    python benchmarks/resample_effect.py demo/openpose.yaml [--steps 300] [--seeds 3]

Two runs of one seed start from the same weights and see the same crops and targets, so they differ
only in how the pixels were resampled. Each network is scored on validation images of both kinds.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import torchpose_data as tpd

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from train_openpose import fit_network, score_network

MODES = ("fast", "caffe")


def train_and_score(experiment, steps):
    """The scores for each resampling mode of the validation images."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        out = Path(directory)
        torch.manual_seed(experiment.seed)
        trained = fit_network(experiment, argparse.Namespace(steps=steps, paf_weight=1.0, out=out))
        return {
            mode: score_network(experiment.with_overrides({"val.resample": mode}), *trained, out)
            for mode in MODES
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for trained_on in MODES:
        runs = []
        for seed in range(args.seeds):
            overrides = {"seed": seed, "train.resample": trained_on}
            experiment = tpd.load_experiment(args.experiment, overrides)
            runs.append(train_and_score(experiment, args.steps))
        for scored_on in MODES:
            print(f"trained on {trained_on}, scored on {scored_on}")
            for name in ("ap", "pck", "median_error"):
                values = [getattr(run[scored_on], name) for run in runs]
                by_seed = ", ".join(f"{value:.3f}" for value in values)
                print(f"  {name}: {np.mean(values):.3f} (by seed: {by_seed})", flush=True)


if __name__ == "__main__":
    main()

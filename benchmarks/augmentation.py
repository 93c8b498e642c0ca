"""The cost of RTMPose's `augment` steps on one core, relative to a sample without them."""

import tempfile
from functools import partial
from pathlib import Path

import yaml
from timing import compare_rates, iterate_stock_loader, measure_rate, use_one_thread
from workloads import Workload, make_parser

import torchpose_data as tpd

EXPERIMENT = Path(__file__).resolve().parents[1] / "configs/rtmpose_coco.yaml"


def measure_dataset(dataset):
    return measure_rate(iterate_stock_loader(dataset), len(dataset), seconds=1)


def main():
    options = make_parser(__doc__).parse_args()
    use_one_thread()
    steps = yaml.safe_load(EXPERIMENT.read_text())["train"]["augment"]
    cases = {"all steps": steps, "`HSVJitter` and `Erase` alone": [steps[0], steps[-1]]}
    print("| `augment` | time a sample |\n|---|--:|")
    with tempfile.TemporaryDirectory() as directory:
        data = Workload.from_options(Path(directory), options)
        open_dataset = partial(data.open, tpd.TopDownDataset, target="simcc")
        baseline = partial(measure_dataset, open_dataset())
        for name, augment in cases.items():
            augmented = partial(measure_dataset, open_dataset(augment=augment))
            print(f"| {name} | {compare_rates(augmented, baseline, rounds=5)[2]:.2f} |")


if __name__ == "__main__":
    main()

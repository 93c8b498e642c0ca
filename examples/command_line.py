"""The training scripts' command line, which names an experiment or just the data."""

import argparse
import os
import sys
from pathlib import Path

import torch
import yaml
from torch import distributed

import torchpose_data as tpd

RANK = int(os.environ.get("RANK", 0))  # set by torchrun
# For data that comes with no experiment:
BATCH_SIZE = 4
VAL_FRACTION = 0.2


def make_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="labelled data, or an experiment's YAML file")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as seed=1")
    parser.add_argument("--steps", type=int, help="batches (default: a few minutes on a CPU)")
    parser.add_argument("--out", type=Path, help="the directory to write (default: runs/SOURCE)")
    return parser


def run_script(main, parser, *types):
    """Call `main(experiment, args)`. `types` are the datasets that it takes, the default first."""
    args = parser.parse_intermixed_args()
    if args.steps is not None and args.steps < 1:
        parser.error("--steps: give 1 or more")
    try:
        if is_experiment_file(args.source):
            experiment = tpd.load_experiment(args.source, args.overrides)
            name = args.source.stem
        else:
            experiment = make_default_experiment(args.source, types[0], args.overrides)
            name = f"{args.source.resolve().stem}_{Path(parser.prog).stem.removeprefix('train_')}"
        validate_dataset_types(experiment, types)
        args.out = args.out or Path("runs", name)
        args.out.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(experiment.seed)
        if distributed.is_torchelastic_launched():
            init_process_group()
        main(experiment, args)
    except (tpd.ConfigError, tpd.DataError, OSError, yaml.YAMLError) as error:
        sys.exit(f"error: {error}")
    if distributed.is_initialized():
        distributed.barrier()  # gloo may abort a rank that exits straight after an exchange
        distributed.destroy_process_group()


def make_default_experiment(source, dataset_type, overrides):
    """Default data settings. Images are held out, unless others are named for validation."""
    loader = {"batch_size": BATCH_SIZE}
    if not torch.cuda.is_available():
        loader["num_workers"] = 0  # the network needs every core
    dataset = {"type": dataset_type.__name__, "source": source}
    sections = {"dataset": dataset, "train": {}, "val": {}, "loader": loader}
    experiment = tpd.experiment_from(sections, overrides=overrides)
    try:
        experiment.dataset("val")
    except tpd.ConfigError:  # no validation split; any other error is raised again later
        return experiment.with_overrides({"val_fraction": VAL_FRACTION})
    return experiment


def is_experiment_file(path):
    """Unlike DeepLabCut's and YOLO's YAML files, an experiment has a section with a `type`."""
    content = yaml.safe_load(path.read_bytes()) if path.suffix in (".yaml", ".yml") else None
    sections = content.values() if isinstance(content, dict) else ()
    return any(isinstance(section, dict) and "type" in section for section in sections)


def validate_dataset_types(experiment, types):
    for split in ("train", "val"):
        if (actual := experiment.dataset_type(split)) not in types:
            names = " or ".join(dataset_type.__name__ for dataset_type in types)
            raise tpd.ConfigError(
                f"{split} is a {actual.__name__}, but this script trains on {names}"
            )


def init_process_group():
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")

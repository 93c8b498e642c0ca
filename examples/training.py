"""The loops that the training scripts share. Both work under torchrun, and training resumes."""

from pathlib import Path

import torch
from command_line import RANK
from drawing import draw_contact_sheet
from network import get_device
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import torchpose_data as tpd

LEARNING_RATE = 4e-3
BACKBONE_LEARNING_RATE = 5e-4
WARMUP_FRACTION = 0.05
CHECKPOINT_INTERVAL = 100  # steps


def train_network(network, loader, compute_loss, args, sample_count, **extras):
    """Minimise `compute_loss(dataset, network, batch)`, for `args.steps` or `sample_count`.

    Each checkpoint holds the plain values of `extras` too.
    """
    dataset = loader.dataset
    path = args.out / "checkpoint.pt"
    steps = args.steps or max(sample_count // loader.batch_size, 1)
    optimiser = make_optimiser(network.to(get_device()))
    parts = {"network": network, "optimiser": optimiser, "loader": loader}
    # Paths are excluded: data may move, and the loader's state identifies it by content.
    settings = {k: repr(v) for k, v in vars(dataset.settings).items() if not isinstance(v, Path)}
    identity = {"settings": settings, "architecture": network.arguments}
    last_step = restore_checkpoint(path, parts, identity)
    model = DistributedDataParallel(network) if distributed.is_initialized() else network
    for step, batch in zip(range(last_step + 1, steps + 1), loader, strict=False):
        step_optimiser(optimiser, loss := compute_loss(dataset, model, batch), step, steps)
        if RANK == 0 and (step % CHECKPOINT_INTERVAL == 0 or step == steps):
            print(f"step {step} of {steps}: loss {loss.item():.5f}", flush=True)
            save_checkpoint(path, parts, step=step, **identity, **extras)
    if distributed.is_initialized():
        for statistics in network.buffers():  # so that all ranks validate the saved network
            distributed.broadcast(statistics, 0)
    network.eval()


def make_optimiser(network):
    groups = {}
    for name, weights in network.named_parameters():
        rate = BACKBONE_LEARNING_RATE if "backbone" in name else LEARNING_RATE
        groups.setdefault(rate, {"params": [], "peak_lr": rate})["params"].append(weights)
    return torch.optim.AdamW(groups.values(), fused=True)


def step_optimiser(optimiser, loss, step, steps):
    """`step` counts from 1. The learning rate is a function of it, so it needs no saved state."""
    factor = min(step / (WARMUP_FRACTION * steps), 1, 2 * (steps - step + 1) / steps)
    for group in optimiser.param_groups:
        group["lr"] = factor * group["peak_lr"]
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def save_checkpoint(path, parts, **values):
    temporary_path = path.with_suffix(".tmp")
    torch.save(values | {name: part.state_dict() for name, part in parts.items()}, temporary_path)
    temporary_path.replace(path)  # so that a kill leaves the earlier checkpoint intact


def restore_checkpoint(path, parts, identity):
    """Load the checkpoint, if there is one, and return its step."""
    if not path.exists():
        return 0
    saved = torch.load(path, map_location="cpu", weights_only=True)
    if any(saved.get(key) != value for key, value in identity.items()):
        raise tpd.ConfigError(f"{path} is from a run with other settings; give another --out")
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    print(f"resuming {path} after step {saved['step']}")
    return saved["step"]


@torch.no_grad()
def validate_network(network, experiment, decode, output_directory, **options):
    """Score the results of `decode(dataset, network, data, meta)`, and draw the first eight.

    `options` override the settings of the validation dataset and its loader.
    """
    loader = experiment.loader("val", meta=True, device=get_device(), **options)
    dataset = loader.dataset
    # OpenPose's heatmaps do not distinguish classes, so several are scored as one.
    is_openpose = isinstance(dataset.codec, tpd.OpenPoseCodec)
    category_id = -1 if is_openpose and len(dataset.class_names) > 1 else None
    results = []
    previews = []
    for batch, meta in loader:
        decoded = decode(dataset, network, batch.data, meta)
        results += tpd.coco_results(dataset, decoded, meta, category_id=category_id)
        previews += list(zip(meta.index.tolist(), decoded, strict=True))[: 8 - len(previews)]
    if distributed.is_initialized():
        gathered = [None] * distributed.get_world_size()
        distributed.all_gather_object(gathered, results)
        results = gathered
    if RANK != 0:
        return None
    print(scores := tpd.evaluate(dataset, results))
    if isinstance(dataset, tpd.CenterNetDataset) and scores.kind != "boxes":
        print(tpd.evaluate(dataset, results, kind="boxes"))
    draw_contact_sheet(dataset, previews).save(output_directory / "predictions.png")
    print(f"saved checkpoint.pt and predictions.png in {output_directory}")
    return scores

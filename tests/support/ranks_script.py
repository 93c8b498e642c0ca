"""Run by `torchrun --module` with FRAMEWORK SOURCES OUT. Each rank saves its batches."""

import sys
from pathlib import Path

import torch
import torch.distributed as distributed

from tests.support.loaders import create_lightning_recorder, create_lightning_trainer
from tests.support.synthetic import open_dataset
from torchpose_data.loading.loader import make_loader


def create_loader(phase):
    dataset = open_dataset("cpm_lmdb", sys.argv[2], phase=phase, meta=True)
    return make_loader(dataset, batch_size=3 if phase == "train" else 1, num_workers=1)


def train_epoch(model, optimizer, loader, backward=torch.Tensor.backward):
    for batch in loader:
        optimizer.zero_grad()
        backward(model(batch[0].data).square().mean())
        optimizer.step()
        yield batch


def create_model():
    model = torch.nn.Conv2d(3, 1, 8, stride=8)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def run_ddp(output_directory):
    early = create_loader("train")  # before there is a process group
    distributed.init_process_group("gloo")
    model, optimizer = create_model()
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    batches = train_epoch(ddp, optimizer, early)
    train_batches = [next(batches)]
    states = [early.state_dict()]
    distributed.broadcast_object_list(states)  # rank 0's serves all
    later = create_loader("train")
    later.load_state_dict(states[0])
    train_batches += [*train_epoch(ddp, optimizer, later), *train_epoch(ddp, optimizer, later)]
    return {
        "train": train_batches,
        "val": list(create_loader("val")),
        "weights": model.weight.detach(),
    }


def run_accelerate(output_directory):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader, val = accelerator.prepare(
        *create_model(), create_loader("train"), create_loader("val")
    )
    train_batches = [next(train_epoch(model, optimizer, loader, accelerator.backward))]
    accelerator.save_state(output_directory / "state")
    accelerator.wait_for_everyone()
    list(loader)
    accelerator.load_state(output_directory / "state")
    for _ in range(2):
        train_batches += train_epoch(model, optimizer, loader, accelerator.backward)
    return {"train": train_batches, "val": list(val), "weights": model.module.weight.detach()}


def run_lightning(output_directory):
    model = create_lightning_recorder()
    trainer = create_lightning_trainer(output_directory, devices=2, strategy="ddp", max_epochs=2)
    trainer.fit(model, create_loader("train"), create_loader("val"))
    predicted = trainer.predict(model, create_loader("val"))
    assert len(predicted) == len(model.batches["val"]) // 2
    return {
        "train": model.batches["train"],
        "val": predicted,
        "weights": model.conv.weight.detach(),
    }


if __name__ == "__main__":
    output_directory = Path(sys.argv[3])
    result = globals()[f"run_{sys.argv[1]}"](output_directory)
    torch.save(result, output_directory / f"{distributed.get_rank()}.pt")
    distributed.barrier()
    distributed.destroy_process_group()

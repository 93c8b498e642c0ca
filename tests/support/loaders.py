"""Helpers for the tests of make_loader."""

import itertools
import random

import numpy as np
import torch


class NoisyDataset(torch.utils.data.Dataset):
    """A custom wrapper that appends a number from each global generator to `(sample, meta)`."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        noise = [torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()]
        return *self.inner[index], torch.tensor(noise, dtype=torch.float64)


def take_batches(batches, count):
    return list(itertools.islice(batches, count))


def get_indices(batches):
    return [batch[1].index.tolist() for batch in batches]


def sort_samples_by_index(batches):
    """The samples of batches with meta, in the order of their indices."""
    rows = {}
    for sample, meta in batches:
        rows.update(zip(meta.index.tolist(), zip(*sample, strict=True), strict=True))
    return [rows[index] for index in sorted(rows)]


def create_lightning_recorder():
    """A LightningModule that records every batch in `.batches`."""
    import lightning

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 1, 8, stride=8)
            self.batches = {"train": [], "val": []}

        def training_step(self, batch):
            self.batches["train"].append(batch)
            return self.conv(batch[0].data).square().mean()

        def validation_step(self, batch):
            self.batches["val"].append(batch)

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Recorder()


def create_lightning_trainer(root_directory, **keywords):
    import lightning

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu",
        default_root_dir=root_directory,
        num_sanity_val_steps=0,
        **quiet,
        **keywords,
    )

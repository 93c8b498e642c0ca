"""The loader under Lightning, Hugging Face's Trainer and Accelerate."""

from functools import partial

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import torchpose_data as tpd
from tests.support.loaders import create_lightning_recorder, create_lightning_trainer, get_indices
from tests.support.synthetic import are_equal, open_dataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # the frameworks' hints
create_loader = partial(tpd.make_loader, batch_size=3, num_workers=0)


@pytest.mark.parametrize("in_hook", [False, True])
def test_lightning_overfits_on_the_first_batches(source_directory, tmp_path, in_hook):
    pytest.importorskip("lightning")
    loader_factory = partial(create_loader, open_dataset("cpm_lmdb", source_directory, meta=True))
    model = create_lightning_recorder()
    type(model).train_dataloader = lambda _: loader_factory()
    trainer = create_lightning_trainer(tmp_path, max_epochs=2, overfit_batches=2)
    trainer.fit(model, None if in_hook else loader_factory(), loader_factory())
    assert (
        get_indices(model.batches["train"])
        == get_indices(model.batches["val"])
        == [[0, 1, 2], [3, 4, 5]] * 2
    )


@pytest.mark.parametrize(
    "loader_factory",
    [partial(create_loader, device="cpu"), partial(DataLoader, batch_size=3, num_workers=1)],
)
def test_meta_stays_float32_under_bf16_true(source_directory, tmp_path, loader_factory):
    pytest.importorskip("lightning")
    dataset = open_dataset("cpm_lmdb", source_directory, meta=True, phase="val")
    trainer = create_lightning_trainer(tmp_path, precision="bf16-true")
    predicted = trainer.predict(create_lightning_recorder(), loader_factory(dataset))
    for (sample, meta), (_, exact) in zip(predicted, create_loader(dataset), strict=True):
        assert (sample.data.dtype, meta.matrix.dtype) == (torch.bfloat16, torch.float32)
        assert are_equal(meta, exact)


class TestLightning:
    @pytest.fixture
    def loader_factory(self, source_directory):
        pytest.importorskip("lightning")
        return partial(create_loader, open_dataset("cpm_lmdb", source_directory, meta=True))

    @pytest.mark.parametrize(
        "interval", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}], ids=str
    )
    @pytest.mark.parametrize("validates", [False, True])
    def test_every_checkpoint_resumes_exactly(self, loader_factory, tmp_path, interval, validates):
        from lightning.pytorch.callbacks import ModelCheckpoint

        def fit(start=None, **keywords):
            model = create_lightning_recorder()
            val = loader_factory(shuffle=False) if validates else None
            trainer = create_lightning_trainer(tmp_path, max_epochs=3, **keywords)
            trainer.fit(model, loader_factory(num_workers=1), val, ckpt_path=start)
            return model.batches["train"]

        reference = loader_factory()
        expected = [*reference, *reference, *reference]
        assert are_equal(
            fit(callbacks=ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **interval)), expected
        )
        for step_count in range(1, 8) if "every_n_train_steps" in interval else (3, 6):
            resumed = fit(tmp_path / f"step={step_count}.ckpt", enable_checkpointing=False)
            assert get_indices(resumed) == get_indices(expected[step_count:]), step_count
            assert are_equal(resumed, expected[step_count:])

    def test_epochs_advance_when_hook_recreates_loader(self, loader_factory, tmp_path):
        model = create_lightning_recorder()
        reference = loader_factory()
        type(model).train_dataloader = lambda _: loader_factory()
        create_lightning_trainer(tmp_path, max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(
            model
        )
        assert are_equal(model.batches["train"], [*reference, *reference])

    @pytest.mark.parametrize("in_hook", [False, True])
    def test_predict_receives_every_sample_with_its_index(self, loader_factory, tmp_path, in_hook):
        from lightning.pytorch.callbacks import BasePredictionWriter

        class Writer(BasePredictionWriter):
            def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
                recorded_indices.append(batch_indices)

        recorded_indices = []
        model = create_lightning_recorder()
        loader = partial(loader_factory, drop_last=True, shuffle=False)
        type(model).predict_dataloader = lambda _: loader()
        trainer = create_lightning_trainer(tmp_path, callbacks=Writer())
        predicted = trainer.predict(model, None if in_hook else loader())
        assert recorded_indices == get_indices(predicted) == [[0, 1, 2], [3, 4, 5], [6]]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 114, 8, stride=8)
        self.batches = []

    def forward(self, data, labels):
        self.batches.append((data, labels))
        return {"loss": (self.conv(data) - labels).square().mean()}


def create_hugging_face_trainer(output_directory, **keywords):
    transformers = pytest.importorskip("transformers")
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        output_directory, num_train_epochs=3, per_device_train_batch_size=3, save_steps=1, **quiet
    )
    return transformers.Trainer(Network(), arguments, **keywords)


def test_hugging_face_trainer_accepts_dataset(source_directory, tmp_path):
    dataset = open_dataset("cpm_lmdb", source_directory, phase="val")
    trainer = create_hugging_face_trainer(tmp_path, train_dataset=dataset)
    trainer.train()
    rows = [row for batch in trainer.model.batches for row in zip(*batch, strict=True)]
    assert [sum(are_equal(row, sample) for row in rows) for sample in dataset] == [3] * len(dataset)


@pytest.mark.parametrize("workers", [0, 1])
def test_hugging_face_trainer_resumes_loader_exactly(source_directory, tmp_path, workers):
    dataset = open_dataset("cpm_lmdb", source_directory)
    mixed = ConcatDataset([Subset(dataset, [6, 5, 4]), Subset(dataset, range(4))])

    def train(output_directory, checkpoint=None):
        trainer = create_hugging_face_trainer(tmp_path / output_directory)
        trainer.get_train_dataloader = lambda: create_loader(
            mixed, num_workers=workers, collate_fn=trainer.data_collator
        )
        trainer.train(checkpoint and str(tmp_path / "uninterrupted" / checkpoint))
        return trainer.model.batches

    uninterrupted = train("uninterrupted")
    assert len(uninterrupted) == 9
    for step_count in (1, 3, 5):
        assert are_equal(train("resumed", f"checkpoint-{step_count}"), uninterrupted[step_count:])


@pytest.mark.parametrize("count", [1, 2])
def test_skip_first_batches_yields_the_loaders_batches(source_directory, count):
    accelerate = pytest.importorskip("accelerate")
    loader_factory = partial(
        create_loader, open_dataset("cpm_lmdb", source_directory), device="cpu", dtype="float16"
    )
    reference = loader_factory()
    loader = loader_factory(num_workers=1)
    expected = [*reference, *reference]
    assert are_equal([*accelerate.skip_first_batches(loader, count), *loader], expected[count:])

"""`make_loader(renderer=)`. The kernels run on CUDA if there is a GPU, else in the interpreter."""

import collections
import itertools
import shutil
import sys
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

pytest.importorskip("triton")

import torchpose_data as tpd
from tests.support.device_rendering import DEVICE
from tests.support.servers import serve_http
from tests.support.synthetic import KINDS, open_dataset, write_sources
from torchpose_data.images.file_image import FileImage
from torchpose_data.loading import device_rendering
from torchpose_data.rendering.triton import renderer

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Without a GPU, the JPEGs are gray and coarse, which the interpreter decodes quickly."""
    directory = write_sources(tmp_path_factory.mktemp("sources"))
    for path in directory.glob("*.jpg") if DEVICE == "cpu" else ():
        Image.open(path).convert("L").save(path, quality=3)
    return directory


def create_loader(dataset, batch_size=2, renderer="triton", **settings):
    settings = {"num_workers": 0, "device": DEVICE} | settings
    return tpd.make_loader(dataset, batch_size, renderer=renderer, **settings)


def assert_batches_agree(dataset, gray_level, **settings):
    loaders = (create_loader(dataset, renderer=name, **settings) for name in ("triton", "cpu"))
    for actual, expected in zip(*loaders, strict=True):
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual.data, expected.data, rtol=0, atol=gray_level)
        torch.testing.assert_close(actual[1:], expected[1:], rtol=0, atol=1e-4)


def get_gray_level(dataset):
    return 1.001 * float(dataset.painter.normalization[1].max())


@pytest.mark.parametrize("kind", KINDS)
def test_every_dataset_agrees_with_the_cpu(kind, directory):
    dataset = open_dataset(kind, directory)
    assert_batches_agree(Subset(dataset, [0, 3]), get_gray_level(dataset))


def test_remote_images_agree_with_the_cpu(directory):
    with serve_http(directory) as server:
        dataset = open_dataset("top_down", directory, images=server.url, memory_limit_gb=1e-4)
        assert_batches_agree(Subset(dataset, [0, 3]), get_gray_level(dataset))


@needs_gpu
@pytest.mark.parametrize(
    ("dataset_class", "settings"),
    [
        *((tpd.TopDownDataset, {"target": target}) for target in ("udp", "msra", "simcc")),
        (tpd.TopDownDataset, {"augment": [{"Blur": {"p": 0.3}}]}),
        (tpd.TopDownDataset, {"augment": [tpd.HSVJitter(saturation_shift=30), tpd.Erase()]}),
        (tpd.CPMDataset, {"labels": "caffe"}),
        (tpd.CPMDataset, {"labels": "corrected"}),
        (tpd.SinglePersonCPMDataset, {}),
        (tpd.InstanceDataset, {}),
        (tpd.InstanceDataset, {"max_rotate_degree": 10, "mixup_prob": 0.5}),
        (tpd.CenterNetDataset, {"scale_min": 0.6, "scale_max": 1.4, "flip_prob": 0.5}),
    ],
)
def test_coco_agrees_with_the_cpu(shared, dataset_class, settings):
    dataset = dataset_class(shared / "coco/annotations/person_keypoints_train2017.json", **settings)
    assert_batches_agree(dataset, get_gray_level(dataset), batch_size=32, num_workers=2)


def test_augment_steps_mix_with_albumentations(directory):
    steps = [tpd.HSVJitter(), {"InvertImg": {"p": 0.5}}, tpd.BrightnessContrast(), tpd.Erase()]
    dataset = open_dataset("cpm_lmdb", directory, augment=steps)
    assert_batches_agree(dataset, get_gray_level(dataset), batch_size=7)


@pytest.mark.parametrize(
    "settings", [{"data_dtype": "uint8"}, {"max_rotate_degree": 30, "mixup_prob": 1}]
)
def test_mosaics_agree_with_the_cpu(directory, settings):
    dataset = tpd.InstanceDataset(directory / "set.json", crop_size=64, **settings)
    gray_level = 1 if "data_dtype" in settings else get_gray_level(dataset)
    assert_batches_agree(Subset(dataset, [0, 1, 2, 3]), gray_level, batch_size=4)


def test_gray_input_agrees_with_the_cpu(directory):
    steps = [tpd.HSVJitter(), {"InvertImg": {"p": 0.5}}]
    dataset = open_dataset("cpm_lmdb", directory, color="gray", augment=steps)
    assert_batches_agree(dataset, get_gray_level(dataset), batch_size=7)


def test_custom_crop_and_codec_with_a_schedule(directory):
    class CornerCrop(tpd.Crop):
        size = (16, 24)

        def params(self, record, rng):
            return collections.namedtuple("Params", "left")(rng.up_to(8) if rng else 0)

        def matrix(self, record, params):
            return [[1, 0, -params.left], [0, 1, 0]]

    class JointCodec(tpd.Codec):
        def fields(self, skeleton, size):
            return {"joints": tpd.Field((3, 3), np.float64)}

        def encode(self, instances, mask, out):
            out["joints"][:] = instances.joints[0]

    dataset = tpd.PoseDataset(directory / "set.json", CornerCrop(), JointCodec())
    schedule = {0: {"augment": [tpd.Erase()]}}
    assert_batches_agree(Subset(dataset, [1, 2]), get_gray_level(dataset), schedule=schedule)


def test_cache_dir_serves_decoded_pixels(directory, tmp_path):
    dataset = open_dataset("centernet", directory, cache_dir=tmp_path)
    list(create_loader(Subset(dataset, [0])))
    assert [path for path in tmp_path.rglob("*") if path.stat().st_size > 96 * 128 * 3]


def test_workers_meta_dtype_and_resume(directory):
    dataset = Subset(open_dataset("top_down", directory, meta=True), [0, 1, 2])
    settings = {"dtype": "float16", "channels_last": True}
    loader = create_loader(dataset, num_workers=1, **settings)
    batches = iter(loader)
    next(batches)
    resumed = create_loader(dataset, **settings)
    resumed.load_state_dict(loader.state_dict())
    (expected, expected_meta), [(actual, meta)] = next(batches), list(resumed)
    torch.testing.assert_close((actual, meta), (expected, expected_meta), rtol=0, atol=0)
    assert (actual.data.device.type, actual.data.dtype) == (DEVICE, torch.float16)
    assert actual[1].is_contiguous(memory_format=torch.channels_last)


def test_datasets_of_one_batch_keep_their_settings(directory):
    changes = [{}, {"pixel_std": 2}, {"labels": "caffe"}]
    parts = [Subset(open_dataset("cpm_lmdb", directory, **change), [1]) for change in changes]
    dataset = ConcatDataset([parts[0], parts[1], parts[2], parts[0]])
    assert_batches_agree(dataset, 1 / 255, shuffle=False)


def test_experiment_selects_the_renderer(directory):
    loader = f"{{batch_size: 1, num_workers: 0, device: {DEVICE}, renderer: triton}}"
    path = directory / "experiment.yaml"
    dataset = "{type: DatumLmdbDataset}"
    path.write_text(f"dataset: {dataset}\ntrain: {{source: datums}}\nloader: {loader}\n")
    assert tpd.load_experiment(path).loader("train").settings.renderer == "triton"


def test_image_dataset_gives_a_bare_tensor(directory):
    dataset = Subset(tpd.ImageDataset(directory, like=open_dataset("centernet", directory)), [0])
    actual, expected = (list(create_loader(dataset, renderer=name)) for name in ("triton", "cpu"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1 / 255)


def test_truncated_file_is_a_data_error_at_its_batch(directory, tmp_path):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "0.jpg").write_bytes((tmp_path / "0.jpg").read_bytes()[:-60])
    with pytest.raises(tpd.DataError, match=r"set\.json.*0\.jpg: the image is"):
        next(iter(create_loader(Subset(open_dataset("centernet", tmp_path), [0]))))


def test_damage_after_indexing_is_a_data_error_at_its_batch(directory, monkeypatch):
    read = FileImage.read_indexed_bytes
    reads = itertools.count()

    def read_with_damage(self, start, stop):
        return b"\xa5" * (stop - start) if next(reads) == 2 else read(self, start, stop)

    monkeypatch.setattr(FileImage, "read_indexed_bytes", read_with_damage)
    dataset = Subset(open_dataset("centernet", directory), [0, 1, 5])
    batches = iter(create_loader(dataset, shuffle=False))
    assert len(next(batches).data) == 2
    with pytest.raises(tpd.DataError, match=r"set\.json.*5\.jpg: the image is corrupt"):
        next(batches)


@needs_gpu
def test_batches_repeat_exactly_and_never_synchronize_the_users_stream(directory):
    """The user's stream lags by seconds, so it would read any buffer that is reused too early."""
    dataset = open_dataset("centernet", directory)
    expected = list(itertools.islice(create_loader(dataset, endless=True), 40))
    batches = iter(create_loader(dataset, endless=True, num_workers=2))
    actual = [[tensor.clone() for tensor in next(batches)]]
    torch.cuda._sleep(4 * 10**9)
    actual += [[tensor.clone() for tensor in batch] for batch in itertools.islice(batches, 39)]
    assert not torch.cuda.current_stream().query()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": None}, 'requires device="cuda"'),
        ({"collate_fn": list}, "cannot run a collate_fn"),
        ({"renderer": "cuda"}, "renderer"),
    ],
)
def test_impossible_renderer_is_a_config_error(directory, settings, message):
    with pytest.raises(tpd.ConfigError, match=message):
        create_loader(open_dataset("datum", directory), **settings)


class TestAuto:
    @pytest.fixture
    def render_calls(self, monkeypatch):
        """Lets "auto" choose Triton on DEVICE, and records the size of each batch it renders."""
        calls = []
        render_plan = renderer.render_plan

        def record_call(plan, *arguments):
            calls.append(plan.sample_count)
            return render_plan(plan, *arguments)

        monkeypatch.setattr(renderer, "render_plan", record_call)
        monkeypatch.setattr(device_rendering, "AUTO_DEVICE_TYPES", (DEVICE,))
        return calls

    @pytest.fixture
    def dataset(self, directory):
        return Subset(open_dataset("datum", directory), [0, 1])

    def test_samples_are_checked_once(self, dataset, render_calls):
        loader = create_loader(dataset, renderer="auto", dtype="bfloat16")
        with warnings.catch_warnings(action="error"):
            assert len([*loader, *loader]) == 2
        assert render_calls == [1, 1, 2, 2]

    @pytest.mark.parametrize("failure", ["values", "exception"])
    def test_failed_check_falls_back_with_a_warning(
        self, dataset, render_calls, monkeypatch, failure
    ):
        def render_wrongly(images, buffer, decoded, out):
            if failure == "exception":
                raise RuntimeError("no C compiler")
            out.fill_(-7)

        monkeypatch.setattr(renderer, "_render_images", render_wrongly)
        with pytest.warns(match='renderer="cpu".*sample 0.*(data: |no C compiler)'):
            actual = list(create_loader(dataset, renderer="auto"))
        assert render_calls == [1]
        torch.testing.assert_close(actual, list(create_loader(dataset, renderer="cpu")))

    def test_user_code_or_missing_triton_selects_the_cpu(self, dataset, render_calls, monkeypatch):
        list(create_loader(dataset, renderer="auto", collate_fn=list))
        monkeypatch.setitem(sys.modules, "triton", None)
        list(create_loader(dataset, renderer="auto"))
        assert render_calls == []
        with pytest.raises(tpd.ConfigError, match="pip install triton"):
            create_loader(dataset)

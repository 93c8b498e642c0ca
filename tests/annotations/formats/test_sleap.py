import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import cv2
import h5py
import numpy as np
import pytest
from PIL import ExifTags, Image
from torch.utils.data import DataLoader

import torchpose_data as tpd
from tests.support.annotation_files import write_image
from tests.support.dlc_projects import open_phase
from tests.support.synthetic import make_texture
from tests.support.videos import read_frame_index, write_indexed_video
from torchpose_data.core.errors import DataError

sio = pytest.importorskip("sleap_io")

LABELLED = [50, 3, 41, 4]


def write_video(path, height=48):
    """Frame n has the red value 4 n."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, (64, height))
    for n in range(60):
        writer.write(np.full((height, 64, 3), (20, 20, 4 * n), np.uint8))
    writer.release()
    return path


def write_labels(path, videos, frames=LABELLED, **options):
    skeleton = sio.Skeleton(["head", "a", "b", "eyeL", "eyeR"], [("head", "a")], [("a", "b")])
    points = np.array([[1, 2], [3, 4], [np.nan, np.nan], [5, 6], [7, 8]])
    prediction = sio.PredictedInstance.from_numpy(points + 9, skeleton, score=0.9)
    labelled = []
    for video in map(sio.load_video, videos):
        for n in frames:
            instance = sio.Instance.from_numpy(points + n, skeleton)
            instance.points["visible"][3] = False
            labelled.append(sio.LabeledFrame(video, n, [instance, prediction]))
        labelled.append(sio.LabeledFrame(video, 0, [prediction]))
    sio.save_slp(sio.Labels(labelled), str(path), verbose=False, **options)
    return path


@pytest.fixture(params=[False, "user"])
def labels(request, tmp_path):
    video = write_video(tmp_path / "old/videos/cam.mp4")
    write_labels(tmp_path / "old/a.slp", [str(video)], embed=request.param)
    if request.param:
        video.unlink()
    return shutil.move(tmp_path / "old", tmp_path / "moved") / "a.slp"


def decode_frames(path):
    capture = cv2.VideoCapture(str(path))
    return [capture.read()[1] for _ in range(60)]


def test_moved_project_has_labels_and_frames(labels, tmp_path):
    annotations, frames = open_phase(labels), decode_frames(write_video(tmp_path / "same.mp4"))
    assert annotations.joints[1].tolist() == [
        [4, 5, 2],
        [6, 7, 2],
        [0, 0, 0],
        [0, 0, 0],
        [10, 11, 2],
    ]
    assert (annotations.starts.tolist(), annotations.sizes[0].tolist()) == (
        [0, 1, 2, 3, 4],
        [48, 64],
    )
    assert annotations.skeleton().mirror_pairs == (("a", "b"), ("eyeL", "eyeR"))
    assert annotations.skeleton().limbs == (("head", "a"),)
    assert "5 predicted" in annotations.notes[0]
    assert annotations.image_table.names[0] == "cam.mp4/50"
    for frame, n in zip(annotations.images, LABELLED, strict=True):
        np.testing.assert_array_equal(frame.read(), frames[n])
    assert len({frame.identity() for frame in annotations.images}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_threads_and_workers_read_the_same_frames(labels, start):
    frames, read = (
        list(pickle.loads(pickle.dumps(open_phase(labels))).images) * 8,
        methodcaller("read"),
    )
    expected = np.stack(list(map(read, frames)))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(read, frames)), expected)
    loader = DataLoader(frames, None, collate_fn=read, num_workers=2, multiprocessing_context=start)
    np.testing.assert_array_equal(list(loader), expected)
    np.testing.assert_array_equal(list(map(read, frames)), expected)


def test_image_list_returns_paths(tmp_path):
    files = [str(write_image(tmp_path / f"{n}.png")) for n in range(3)]
    assert (
        list(open_phase(write_labels(tmp_path / "a.slp", [files], [2, 1])).images) == files[:0:-1]
    )


def test_missing_or_ambiguous_video_is_rejected(tmp_path):
    videos = [write_video(tmp_path / f"{day}/cam.mp4") for day in ("mon", "tue")]
    labels = write_labels(tmp_path / "a.slp", list(map(str, videos)))
    for video in videos:
        video.unlink()
    with pytest.raises(DataError, match=r"mon/cam\.mp4 does not exist"):
        open_phase(labels)
    with pytest.raises(DataError, match="could be either"):
        open_phase(labels, images=write_video(tmp_path / "flat/cam.mp4").parent)
    with pytest.raises(DataError, match="labelled on a video of 64 x 48"):
        open_phase(labels, images=write_video(tmp_path / "small/cam.mp4", 32).parent)


def test_predictions_only_corrupt_file_and_missing_extra_are_rejected(tmp_path, monkeypatch):
    labels = write_labels(tmp_path / "a.slp", [str(write_video(tmp_path / "cam.mp4"))], [])
    with pytest.raises(DataError, match="1 predicted ones are not labels"):
        open_phase(labels)
    labels.write_bytes(labels.read_bytes()[:999])
    with pytest.raises(DataError, match="sleap-io cannot read it"):
        open_phase(labels)
    monkeypatch.setitem(sys.modules, "sleap_io", None)
    with pytest.raises(DataError, match="pip install sleap-io"):
        open_phase(labels)


def test_label_past_last_frame_is_rejected(tmp_path):
    labels = write_labels(tmp_path / "a.slp", [str(write_video(tmp_path / "cam.mp4"))], [60])
    with pytest.raises(DataError, match="labels on frame 60, past the end"):
        open_phase(labels)


def write_instance(path, video, frame_index=0):
    instance = sio.Instance.from_numpy(np.array([[5.0, 5], [20, 20]]), sio.Skeleton(["a", "b"]))
    labels = sio.Labels([sio.LabeledFrame(video, frame_index, [instance])])
    sio.save_slp(labels, str(path), verbose=False)
    return path


def read_rgb(path, **settings):
    return tpd.CenterNetDataset(path, flip_prob=0, **settings).source_image(0)[..., ::-1]


def test_dropped_frames_give_nth_frame_and_warn(tmp_path):
    path = write_indexed_video(tmp_path / "cam.mp4", gap=5)
    with pytest.warns(UserWarning, match=r"cam\.mp4 has dropped frames .* \.pkg\.slp"):
        annotations = open_phase(write_labels(tmp_path / "a.slp", [str(path)]))
    assert [read_frame_index(frame.read()) for frame in annotations.images] == LABELLED
    assert "ambiguous" in annotations.notes[0]


@pytest.mark.parametrize("grayscale", [False, True])
@pytest.mark.parametrize("kind", ["video", "cropped_video", 1, 3, 6])
def test_pixels_equal_sleap_io(tmp_path, kind, grayscale):
    if isinstance(kind, int):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = kind
        Image.fromarray(make_texture(np.random.default_rng(0), 48, 64)).save(
            tmp_path / "a.jpg", exif=exif
        )
        video = sio.load_video([str(tmp_path / "a.jpg")], grayscale=grayscale)
    else:
        video = sio.load_video(str(write_video(tmp_path / "a.mp4")), grayscale=grayscale)
    if kind == "cropped_video":
        video = video.crop((-4, 8, 40, 40))
    actual = read_rgb(write_instance(tmp_path / "a.slp", video))
    np.testing.assert_array_equal(actual, np.broadcast_to(video[0], (*video[0].shape[:2], 3)))


@pytest.mark.parametrize("name", ["stack.h5", "stack.tif"])
@pytest.mark.parametrize(("white_level", "expected"), [(None, 128), (16383, 32)])
def test_16_bit_stack_is_scaled_by_white_level(tmp_path, name, white_level, expected):
    stack = np.full((5, 48, 64, 1), 2048, np.uint16)
    with h5py.File(tmp_path / "stack.h5", "w") as file:
        file["video"] = stack
    with pytest.importorskip("tifffile").TiffWriter(tmp_path / "stack.tif") as writer:
        for page in stack:
            writer.write(page[..., 0])
    labels = write_instance(tmp_path / "a.slp", sio.load_video(str(tmp_path / name)), 2)
    assert np.unique(read_rgb(labels, white_level=white_level)).tolist() == [expected]


def test_skeletons_with_equal_nodes_are_one_class(tmp_path):
    positions = {"snout": [10, 10], "tail": [30, 20], "wing": [5, 5]}
    skeletons = [("snout", "tail"), ("tail", "snout"), ("wing", "tail")]
    instances = [
        sio.Instance.from_numpy(
            np.array([positions[node] for node in nodes]), sio.Skeleton(list(nodes), name=nodes[0])
        )
        for nodes in skeletons
    ]
    video = sio.load_video([str(write_image(tmp_path / "a.png"))])
    labels = sio.Labels([sio.LabeledFrame(video, 0, instances)])
    sio.save_slp(labels, str(tmp_path / "a.slp"), verbose=False)
    annotations = open_phase(tmp_path / "a.slp")
    assert (annotations.class_names, annotations.classes.tolist()) == (("snout", "wing"), [0, 0, 1])
    np.testing.assert_array_equal(annotations.joints[0], annotations.joints[1])


@pytest.mark.parametrize(
    ("name", "instance_count"),
    {
        "centered_pair.slp": 140,
        "labels.v002.rel_paths.slp": 9,
        "legacy_hidden_complete.slp": 2,
        "minimal_instance.pkg.slp": 2,
        "small_robot_siv.slp": 3,
    }.items(),
)
def test_sleap_sample_projects_open(shared, name, instance_count):
    path = shared / "datasets/sleap" / name
    annotations = open_phase(path)
    assert len(annotations.boxes) == instance_count
    assert read_rgb(path).shape == (*annotations.sizes[0], 3)

"""SLEAP's .slp and .pkg.slp, read with sleap-io."""

import os
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from ...core.errors import DataError
from ...core.settings.warning import warn
from ...images.arrays import ArrayFrame
from ...images.files import open_image, read_high_depth_pixels, read_image_size
from ...images.reader import ImageRef
from ...images.video import VIDEO_SUFFIXES, Video
from ...storage.file_identity import get_file_identity
from ..identities import add_identities
from ..images import ImageTable
from ..joint_layout import JointLayout
from ..model import Annotations, assign_classes, build_annotations


def load_sleap(path: Path, directory: Path | None, exif: bool) -> Annotations:
    labels = _load_labels(path)
    all_frames = labels.labeled_frames
    # A negative frame has been reviewed, and shows no animal.
    frames = [frame for frame in all_frames if frame.user_instances or frame.is_negative]
    predicted_count = sum(len(frame.predicted_instances) for frame in all_frames)
    instances = [instance for frame in frames for instance in frame.user_instances]
    if not instances:
        raise DataError(
            f"{path}: has no labelled instances, and its {predicted_count:,} predicted ones are "
            "not labels; in SLEAP, convert the correct predictions to instances and save"
        )
    skeletons = {id(instance.skeleton): instance.skeleton for instance in instances}
    layout = _build_layout(str(path), list(skeletons.values()))
    videos = SleapVideos(path, directory)
    images = (videos.get_image(frame.video, int(frame.frame_idx)) for frame in frames)
    references, names = zip(*images, strict=True)
    columns = {
        key: [(layout.names or ()).index(name) for name in skeleton.node_names]
        for key, skeleton in skeletons.items()
    }
    points = [_stack_points(frame.user_instances, columns, layout.count) for frame in frames]
    annotations = build_annotations(
        layout, ImageTable(references, names, exif=exif), points, class_name="animal"
    )

    # A merged project repeats a skeleton, possibly with its nodes in another order.
    class_names: dict[frozenset[int], str] = {}
    for key, skeleton in skeletons.items():
        class_names.setdefault(frozenset(columns[key]), str(skeleton.name))
    if len(class_names) > 1:
        class_indices = {key: list(class_names).index(frozenset(columns[key])) for key in columns}
        classes = [class_indices[id(instance.skeleton)] for instance in instances]
        annotations = assign_classes(annotations, classes, list(class_names.values()))

    # A tracker creates many tracks that only predictions use.
    predicted_tracks = {item.track for frame in all_frames for item in frame.predicted_instances}
    annotations = add_identities(
        annotations,
        [instance.track.name if instance.track else "" for instance in instances],
        (track.name for track in labels.tracks if track not in predicted_tracks),
    )

    notes = [
        f"{video_path} has dropped frames or a variable frame rate. Frame n is read as the n-th "
        "decoded frame, but SLEAP seeks by time and may have shown another, so its labels are "
        "ambiguous; export a .pkg.slp from SLEAP, which embeds the labelled frames"
        for video_path in videos.variable_rate_paths
    ]
    for note in notes:
        warn(f"{path}: {note}")
    if predicted_count:
        notes.append(f"{predicted_count:,} predicted instances are not labels, and are skipped")
    video_frames = np.array([name if "/" in name else "" for name in names])
    return replace(annotations, notes=tuple(notes), video_frames=video_frames)


def _load_labels(path: Path) -> Any:
    try:
        import sleap_io
    except ImportError:
        raise DataError(
            f"{path}: reading SLEAP's files needs sleap-io; pip install sleap-io"
        ) from None
    try:
        # The stored video paths may be stale, or be URLs.
        return sleap_io.load_slp(str(path.absolute()), open_videos=False)
    except Exception as error:  # h5py and sleap-io raise many types for a corrupt file
        raise DataError(
            f"{path}: sleap-io cannot read it ({error}); save it again in SLEAP"
        ) from None


def _build_layout(source: str, skeletons: list[Any]) -> JointLayout:
    names = tuple(dict.fromkeys(name for skeleton in skeletons for name in skeleton.node_names))
    limbs = [limb for skeleton in skeletons for limb in skeleton.edge_names]
    flip_pairs = [sorted(pair) for skeleton in skeletons for pair in skeleton.symmetry_names]

    def to_indices(pairs: list[Any]) -> list[tuple[int, int]]:
        return list(dict.fromkeys((names.index(a), names.index(b)) for a, b in pairs if a != b))

    return JointLayout(source, len(names), names, to_indices(limbs), to_indices(flip_pairs))


def _stack_points(
    instances: list[Any], columns: dict[int, list[int]], joint_count: int
) -> np.ndarray:
    points = np.full((len(instances), joint_count, 2), np.nan)
    for row, instance in zip(points, instances, strict=True):
        row[columns[id(instance.skeleton)]] = instance.numpy()  # NaN for an invisible node
    return points


@dataclass(frozen=True, slots=True)
class _BackendFrame:
    """A `Frame` that sleap-io reads. Its backend keeps no file open, so workers can share it."""

    backend: Any
    path: str
    dataset_prefix: str  # identifies one of the file's videos
    size: tuple[int, int]
    is_high_depth: bool
    index: int

    def __str__(self) -> str:
        return f"{self.path}, {self.dataset_prefix}frame {self.index}"

    def identity(self) -> bytes:
        return _get_identity(self.path, f"{self} {self.backend.grayscale}")

    def read(self) -> np.ndarray:
        try:
            pixels: np.ndarray = self.backend.get_frame(self.index)
        except Exception as error:  # h5py and the decoders raise many types
            raise DataError(f"{self}: cannot be read ({error}); export it again") from None
        if pixels.dtype == np.uint8:
            return ArrayFrame(pixels, str(self)).read()
        return pixels[..., [2, 1, 0] if pixels.shape[2] >= 3 else [0, 0, 0]]


@dataclass(frozen=True, slots=True)
class _UnrotatedImage:
    """A `Frame` of an image file whose EXIF orientation is ignored, whatever `exif` is."""

    path: str
    size: tuple[int, int]

    def __str__(self) -> str:
        return self.path

    @property
    def is_high_depth(self) -> bool:
        return read_high_depth_pixels(self.path) is not None

    def identity(self) -> bytes:
        return _get_identity(self.path, "unrotated")

    def read(self) -> np.ndarray:
        pixels = read_high_depth_pixels(self.path)
        return open_image(self.path, exif=False).pixels() if pixels is None else pixels


@dataclass(frozen=True, slots=True)
class _TransformedFrame:
    """A `Frame` with SLEAP's `grayscale` (the red channel only) and `crop` applied."""

    frame: Any
    is_grayscale: bool
    crop: tuple[int, int, int, int] | None  # left, top, right, bottom
    fill: Any

    def __str__(self) -> str:
        return str(self.frame)

    @property
    def size(self) -> tuple[int, int]:
        left, top, right, bottom = self.crop or (0, 0, *self.frame.size[::-1])
        return bottom - top, right - left

    @property
    def is_high_depth(self) -> bool:
        return getattr(self.frame, "is_high_depth", False)

    def identity(self) -> bytes:
        identity: bytes = self.frame.identity()
        return identity and f"{self.is_grayscale} {self.crop} {self.fill} ".encode() + identity

    def read(self) -> np.ndarray:
        pixels: np.ndarray = self.frame.read()
        if self.is_grayscale:
            pixels = cv2.merge([cv2.extractChannel(pixels, 2)] * 3)
        if self.crop:
            from sleap_io.transform.frame import crop_frame

            pixels = crop_frame(pixels[..., ::-1], self.crop, self.fill)[..., ::-1].copy()
        return pixels


class SleapVideos:
    """Locates and opens each video when its first frame is requested.

    Attributes:
        variable_rate_paths: the opened videos that have dropped frames or a variable frame rate.
    """

    def __init__(self, labels_path: Path, directory: Path | None) -> None:
        self._labels_path = Path(os.path.abspath(labels_path))
        self._directory = directory
        self._opened: dict[int, Video | tuple[Any, ...]] = {}  # by the id of sleap-io's video
        self._stored_paths: dict[str, str] = {}  # by resolved path
        self.variable_rate_paths: list[str] = []

    def get_image(self, video: Any, index: int) -> tuple[ImageRef, str]:
        """Return a frame, and a name for it that is equal in a .slp and in its package."""
        stored = (video.source_video or video).filename
        try:
            is_list = isinstance(stored, list)
            name = _get_name(stored[index]) if is_list else f"{_get_name(stored)}/{index}"
            return self._get_frame(video, index), name
        except IndexError:
            raise DataError(
                f"{self._labels_path}: has labels on frame {index}, past the end of "
                f"{video.filename!s:.200}; use the video that was labelled"
            ) from None

    def _get_frame(self, video: Any, index: int) -> ImageRef:
        metadata = video.backend_metadata
        is_grayscale = bool(metadata.get("grayscale", video.grayscale))
        crop = tuple(metadata.get("crop") or ()) or None
        frame: Any
        if isinstance(video.filename, list):
            path = self._resolve_path(video.filename[index])
            is_color, is_rotated = _inspect_image(path)
            is_grayscale &= is_color
            if not (is_rotated or is_grayscale or crop):
                return path
            frame = _UnrotatedImage(path, read_image_size(path, exif=False))
        else:
            if id(video) not in self._opened:
                self._opened[id(video)] = self._open_video(video)
            if not isinstance(opened := self._opened[id(video)], Video):
                return _BackendFrame(*opened, index)  # type: ignore[call-arg]
            frame = opened[index]
        if is_grayscale or crop:
            frame = _TransformedFrame(frame, is_grayscale, crop, metadata.get("crop_fill", 0))
        return frame  # type: ignore[no-any-return]

    def _open_video(self, video: Any) -> Video | tuple[Any, ...]:
        """Return a `Video`, or for HDF5 and TIFF the leading fields of a `_BackendFrame`."""
        path = self._resolve_path(video.filename)
        metadata = video.backend_metadata
        if path.lower().endswith(VIDEO_SUFFIXES):
            frames = Video(path)
            shape = None if metadata.get("crop") else metadata.get("shape")
            if shape and tuple(shape[1:3]) != frames.size:
                raise DataError(
                    f"{path} is {frames.size[1]} x {frames.size[0]}, but {self._labels_path} was "
                    f"labelled on a video of {shape[2]} x {shape[1]}; pass its directory as images="
                )
            if not frames.has_constant_rate:
                self.variable_rate_paths.append(path)
            return frames
        try:
            video.replace_filename(path, open=False)
            video.open(keep_open=False)
            height, width = map(int, video.backend.img_shape[:2])
            is_high_depth = video.backend.read_test_frame().dtype != np.uint8
        except Exception as error:  # h5py and the decoders raise many types
            raise DataError(f"{path}: sleap-io cannot read its frames ({error})") from None
        prefix = "".join(f"{metadata[key]} " for key in ("dataset", "crop") if metadata.get(key))
        return video.backend, path, prefix, (height, width), is_high_depth

    def _resolve_path(self, stored: str) -> str:
        """Return `stored` or, if the project has moved, its longest suffix that exists."""
        if Path(stored) == self._labels_path:
            return stored
        root = self._directory or self._labels_path.parent
        pure_path = PureWindowsPath(stored)
        starts = range(bool(pure_path.anchor), len(pure_path.parts))
        candidates = [root.joinpath(*pure_path.parts[start:]) for start in starts]
        if not self._directory:
            in_videos = root / "videos" / pure_path.name
            candidates = [root / stored, Path(stored), *candidates, in_videos]
        path = next(map(os.path.abspath, filter(os.path.isfile, candidates)), None)
        if path is None:
            raise DataError(
                f"{self._labels_path}: {stored} does not exist, and is not under {root}; pass its "
                "directory as images=, or export a .pkg.slp from SLEAP, which embeds the frames"
            )
        if (other := self._stored_paths.setdefault(path, stored)) != stored:
            raise DataError(
                f"{self._labels_path}: both {other} and {stored} have moved, and {path} could be "
                "either; keep each in a directory with its original name"
            )
        return path


def _inspect_image(path: str) -> tuple[bool, bool]:
    """Return whether the file may have colour, and whether it has an EXIF rotation."""
    try:
        with Image.open(path) as image:
            exif = Image.Exif()
            exif.load(image.info.get("exif", b""))
            is_color = Image.getmodebase(image.mode) != "L"
            return is_color, exif.get(ExifTags.Base.Orientation, 1) != 1
    except Exception:  # Pillow raises many types; the image reader reports a corrupt file
        return True, False


def _get_identity(path: str, prefix: str) -> bytes:
    file_identity = get_file_identity(path)
    return file_identity and os.fsencode(prefix) + file_identity


def _get_name(path: str) -> str:
    return PureWindowsPath(path).name  # accepts either separator

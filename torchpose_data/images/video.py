"""Random access to video frames, from any thread or worker.

Frame n is the n-th frame that sequential decoding outputs. Timestamps serve only to seek: each
packet is labelled with its frame's index, and the decoder copies that label to the frame.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import DataError
from ..storage.file_identity import get_file_identity
from ..storage.local import open_regular
from .containers import count_missing_bytes
from .files import validate_image_size

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".m4v", ".webm", ".mpg", ".mpeg", ".wmv", ".mj2")
UNSUPPORTED_VIDEO_SUFFIXES = (".mts", ".m2ts", ".ts", ".flv", ".ogv", ".3gp", ".h264", ".seq")

_MAX_IDLE_DECODERS = 8  # per process
_SEEK_COST = 4  # in decoded frames
_ONE_FRAME_PER_PACKET = ("h264", "hevc", "mpeg4", "vp9", "av1", "ffv1", "rawvideo")
_MAX_EMPTY_PACKET_BYTES = 8  # MPEG-4 marks a dropped frame with a packet that decodes to nothing
_MISSING = np.iinfo(np.int64).min  # a timestamp or byte offset that the container lacks
_PACKET = np.dtype(
    [("pts", "i8"), ("dts", "i8"), ("offset", "i8"), ("size", "i8")]
    + [(flag, "?") for flag in ("is_keyframe", "is_discard", "is_corrupt")]
)
_PACKET_KEY = ["pts", "offset", "size"]  # identifies a keyframe after a seek
_TRUNCATION_HINT = "copy it again, or keep the remainder with `ffmpeg -i VIDEO repaired.mp4`"


class _Index(NamedTuple):
    identity: bytes  # of the file that was indexed
    frame_indices: np.ndarray  # for each packet, in decoding order; -1 if it has no frame
    keyframes: np.ndarray  # `_PACKET` rows
    keyframe_packet_indices: np.ndarray
    keyframe_frame_indices: np.ndarray
    has_constant_rate: bool

    def find_keyframe(self, frame_index: int) -> int:
        """Return the row of the last keyframe at or before `frame_index`; -1 if there is none."""
        return int(self.keyframe_frame_indices.searchsorted(frame_index, "right")) - 1


class Video(Sequence["VideoFrame"]):
    """The frames of a video file. It holds no decoder, so it can be pickled and forked.

    Attributes:
        size: the frames' height and width.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._index = _build_index(self.path, get_file_identity(self.path))
        self._frame_count = int(self._index.frame_indices.max()) + 1
        self.has_constant_rate = self._index.has_constant_rate
        self.size: tuple[int, int] = self.read_frame(0).shape[:2]

    def __len__(self) -> int:
        return self._frame_count

    def __getitem__(self, index: Any) -> Any:
        return VideoFrame(self, range(len(self))[index], self.size)

    def read_frame(self, frame_index: int) -> np.ndarray:
        """Return (h, w, 3) BGR bytes. Reading in order decodes each frame once."""
        if (identity := get_file_identity(self.path)) != self._index.identity:
            self._index = _build_index(self.path, identity)
        with (
            _translate_errors(self.path),
            _acquire_decoder(self.path, self._index, frame_index) as decoder,
        ):
            return decoder.read_frame(frame_index)


@dataclass(frozen=True, slots=True)
class VideoFrame:
    """A `Frame` of a video."""

    video: Video
    index: int
    size: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.video.path}, frame {self.index}"

    def identity(self) -> bytes:
        file_identity = get_file_identity(self.video.path)
        return file_identity and b"decoded frame %d %s" % (self.index, file_identity)

    def read(self) -> np.ndarray:
        return self.video.read_frame(self.index)


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    import av  # lazily: most datasets have no video

    try:
        yield
    except OSError as error:
        raise DataError(f"{path}: cannot read the video ({error.strerror})") from None
    except av.FFmpegError as error:
        raise DataError(
            f"{path}: cannot decode the video ({error.strerror}); it is corrupt or in an "
            "unsupported format, so copy it again or convert it to H.264 .mp4"
        ) from None


def _open_stream(path: str) -> Any:
    import av

    container = av.open(path)
    stream: Any = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise DataError(f"{path}: has no decodable video stream; convert it to H.264 .mp4")
    # Workers supply the parallelism, and FFmpeg's threads make each seek slower.
    stream.codec_context.thread_count = 1
    return stream


def _demux_packets(stream: Any) -> Iterator[Any]:
    return (packet for packet in stream.container.demux(stream) if packet.size)


def _decode_packets(stream: Any, packets: Iterator[Any], labels: Any) -> Iterator[Any]:
    """Yield frames in display order, each with its packet's element of `labels` as `pts`."""
    for packet, label in zip(packets, labels, strict=False):
        packet.pts = int(label)
        yield from stream.decode(packet)
    yield from stream.decode(None)


def _describe_packet(packet: Any) -> tuple[Any, ...]:
    numbers = (_MISSING if n is None else n for n in (packet.pts, packet.dts, packet.pos))
    return *numbers, packet.size, packet.is_keyframe, packet.is_discard, packet.is_corrupt


@lru_cache(64)  # the splits of a project open the same videos
def _build_index(path: str, identity: bytes) -> _Index:
    with _translate_errors(path):
        with open_regular(path) as file:
            if missing_bytes := count_missing_bytes(file):
                raise DataError(f"{path}: truncated by {missing_bytes:,} bytes; {_TRUNCATION_HINT}")
        stream = _open_stream(path)
        with stream.container:
            packets = np.fromiter(map(_describe_packet, _demux_packets(stream)), _PACKET)
            if not len(packets):
                raise DataError(f"{path}: has no frames; copy it again")
            if packets["is_corrupt"][-1]:
                raise DataError(f"{path}: truncated in its last frame; {_TRUNCATION_HINT}")
            try:
                validate_image_size(stream.codec_context.height, stream.codec_context.width)
            except DataError as error:
                raise DataError(f"{path}: {error}") from None
            order = _order_by_timestamps(stream, packets)
        if order is None:
            order = _order_by_decoding(path, len(packets))
    frame_indices = np.full(len(packets), -1, np.int32)
    frame_indices[order] = np.arange(len(order))
    keyframes = order[packets["is_keyframe"][order]]
    _, groups, counts = np.unique(
        packets[keyframes][_PACKET_KEY], return_inverse=True, return_counts=True
    )
    keyframes = keyframes[counts[groups] == 1]
    return _Index(
        identity,
        frame_indices,
        packets[keyframes],
        keyframes,
        frame_indices[keyframes],
        _has_constant_rate(packets[order]),
    )


def _order_by_timestamps(stream: Any, packets: np.ndarray) -> np.ndarray | None:
    """Return the frames' packet indices in display order; None if only decoding can tell."""
    codec = stream.codec_context.codec
    order = np.argsort(packets["pts"], kind="stable")
    timestamps = packets["pts"][order]
    is_reliable = (
        (codec.intra_only or codec.canonical_name in _ONE_FRAME_PER_PACKET)
        and packets["is_keyframe"][0]
        and order[0] == 0  # otherwise the first frames refer to one that was trimmed
        and timestamps[0] != _MISSING
        and np.diff(timestamps).all()
        and (codec.name != "mpeg4" or packets["size"].min() > _MAX_EMPTY_PACKET_BYTES)
    )
    if stream.codec_context.has_b_frames:
        # Other containers store no presentation timestamps, so FFmpeg guesses them.
        is_reliable &= stream.container.format.name.startswith(("mov", "matroska"))
    else:
        is_reliable &= (np.diff(order) == 1).all()
    return order[~packets["is_discard"][order]] if is_reliable else None


def _order_by_decoding(path: str, packet_count: int) -> np.ndarray:
    stream = _open_stream(path)
    order = []
    with stream.container:
        for frame in _decode_packets(stream, _demux_packets(stream), range(packet_count)):
            if frame.pts == packet_count - 1 and frame.is_corrupt:
                raise DataError(f"{path}: truncated in its last frame; {_TRUNCATION_HINT}")
            order.append(frame.pts)
    return np.array(order, np.int64)


def _has_constant_rate(packets: np.ndarray) -> bool:
    """Return whether a seek by time finds frame n: no gap, and no drift of half a frame."""
    timestamps = packets["pts"] if (packets["pts"] != _MISSING).all() else packets["dts"]
    timestamps = np.sort(timestamps[timestamps != _MISSING])
    if len(timestamps) < 3:
        return True
    uniform, interval = np.linspace(timestamps[0], timestamps[-1], len(timestamps), retstep=True)
    drift = np.abs(timestamps - uniform).max()
    return bool(drift < interval / 2 and np.diff(timestamps).max() < 1.5 * interval)


class _Decoder:
    def __init__(self, path: str, index: _Index) -> None:
        from av.video.reformatter import VideoReformatter

        self.path = path
        self.index = index
        self._reformatter = VideoReformatter()
        self._stream = _open_stream(path)
        codec = self._stream.codec_context
        self._size = {"width": codec.width, "height": codec.height}
        packets = _demux_packets(self._stream)
        self._frames = _decode_packets(self._stream, packets, index.frame_indices)
        self._has_seeked = False
        self._last_index = -1
        self._last_pixels = np.zeros(0, np.uint8)

    def needs_seek(self, frame_index: int) -> bool:
        if frame_index <= self._last_index + _SEEK_COST:
            return frame_index < self._last_index
        keyframe = self.index.find_keyframe(frame_index)
        start = self.index.keyframe_frame_indices.item(keyframe) if keyframe >= 0 else 0
        return bool(start > self._last_index + _SEEK_COST)

    def read_frame(self, frame_index: int) -> np.ndarray:
        if frame_index == self._last_index:  # requested once for each instance in the frame
            return self._last_pixels
        frame = None if self.needs_seek(frame_index) else self._decode_until(frame_index)
        # A keyframe may not be enough, as with intra refresh; retry from further back.
        step = 0
        while frame is None:
            keyframe = self.index.find_keyframe(frame_index) - step
            self._seek(keyframe)
            frame = self._decode_until(frame_index)
            if frame is None and keyframe <= 0:
                raise DataError(
                    f"{self.path}: frame {frame_index} cannot be decoded; the video is corrupt, so "
                    "copy it again or re-encode it"
                )
            step = 2 * step + 1
        pixels = self._reformatter.reformat(
            frame, format="bgr24", interpolation="BICUBIC", threads=1, **self._size
        ).to_ndarray()
        if frame.rotation:
            pixels = np.rot90(pixels, round(frame.rotation / 90))
        self._last_index = frame_index
        self._last_pixels = np.ascontiguousarray(pixels)
        return self._last_pixels

    def _decode_until(self, frame_index: int) -> Any:
        frame = next((frame for frame in self._frames if frame.pts >= frame_index), None)
        if frame is None or frame.pts != frame_index or (frame.is_corrupt and self._has_seeked):
            return None
        return frame

    def _seek(self, keyframe: int) -> None:
        """Resume decoding at row `keyframe` of the index, or at the file's start if it is <= 0."""
        self._has_seeked = keyframe > 0
        start = self.index.keyframe_packet_indices.item(keyframe) if keyframe > 0 else 0
        packets = self._seek_packets(keyframe) if keyframe > 0 else None
        if packets is None:
            self._stream.container.close()
            self._stream = _open_stream(self.path)
            packets = islice(_demux_packets(self._stream), start, None)
        self._frames = _decode_packets(self._stream, packets, self.index.frame_indices[start:])

    def _seek_packets(self, keyframe: int) -> Iterator[Any] | None:
        """Return the packets from a keyframe on; None if the container's seek misses it."""
        import av

        target = self.index.keyframes[keyframe]
        for row in self.index.keyframes[[keyframe, keyframe - 1]]:
            with suppress(av.FFmpegError):
                self._stream.container.seek(int(max(row["pts"], row["dts"])), stream=self._stream)
                packets = _demux_packets(self._stream)
                for packet in packets:
                    pts, dts, offset, size, *_ = _describe_packet(packet)
                    if (pts, offset, size) == target[_PACKET_KEY].item():
                        return chain([packet], packets)
                    if dts > max(target["pts"], target["dts"]):
                        break
        return None


# Keyed by process id: a forked worker shares file offsets with its parent, so it must neither use
# nor close the parent's decoders.
_idle_decoders: dict[int, tuple[Lock, list[_Decoder]]] = {}


@contextmanager
def _acquire_decoder(path: str, index: _Index, frame_index: int) -> Iterator[_Decoder]:
    """Yield a decoder for exclusive use, preferably one that needs no seek to `frame_index`."""
    lock, idle = _idle_decoders.setdefault(os.getpid(), (Lock(), []))
    with lock:
        candidates = (candidate for candidate in idle if candidate.index is index)
        if decoder := min(candidates, key=lambda d: d.needs_seek(frame_index), default=None):
            idle.remove(decoder)
    decoder = decoder or _Decoder(path, index)
    yield decoder  # not reused after an error, since its position is unknown
    with lock:
        idle.append(decoder)
        del idle[:-_MAX_IDLE_DECODERS]

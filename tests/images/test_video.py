"""Frame n of a video is the n-th decoded frame, in any order of access."""

import av
import cv2
import numpy as np
import pytest

from tests.support.videos import read_frame_index, write_indexed_video
from torchpose_data import DataError
from torchpose_data.images import video
from torchpose_data.images.video import Video

FORMATS = {
    "h264.mp4": {"muxer": {"movflags": "faststart"}},
    "open_gop.mkv": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"},
    "intra_refresh.mkv": {"x264-params": "intra-refresh=1"},
    "b_frames.avi": {"codec": "mpeg4", "bf": "2"},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2"},
    "wmv2.wmv": {"codec": "wmv2"},
    "streamed.mkv": {"codec": "mpeg4", "muxer": {"live": "1"}},
}


def decode_with_opencv(path):
    capture = cv2.VideoCapture(str(path))
    return [capture.retrieve()[1] for _ in iter(capture.grab, False)]


def remux(source, destination, pts_offset=0, rotation=0, start=0):
    with av.open(str(source)) as reader, av.open(str(destination), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        stream.set_display_rotation(rotation)
        for packet in list(reader.demux())[start:]:
            if packet.size:
                packet.pts += pts_offset * packet.duration
                packet.dts += pts_offset * packet.duration
                packet.stream = stream
                writer.mux(packet)
    return destination


@pytest.mark.parametrize("gap", [0, 5])
@pytest.mark.parametrize("name", FORMATS)
def test_frame_is_independent_of_access_order(tmp_path, name, gap):
    frames = Video(write_indexed_video(tmp_path / name, gap=gap, **FORMATS[name]))
    assert (len(frames), frames.has_constant_rate) == (60, not gap)
    expected = decode_with_opencv(tmp_path / name)
    for index in [*np.random.default_rng(0).permutation(60).tolist(), *range(60)]:
        assert read_frame_index(frames[index].read()) == index
        np.testing.assert_array_equal(frames[index].read(), expected[index])


def test_edit_list_hides_trimmed_frames(tmp_path):
    frames = Video(remux(write_indexed_video(tmp_path / "a.mp4"), tmp_path / "b.mp4", -5))
    assert len(frames) == 55
    assert [read_frame_index(frames[index].read()) for index in (40, 0, 54)] == [45, 5, 59]


def test_frames_before_first_keyframe_are_not_counted(tmp_path):
    source = write_indexed_video(tmp_path / "a.mkv", bf="0", sc_threshold="0")
    frames = Video(remux(source, tmp_path / "b.mkv", start=3))
    assert len(frames) == 48
    assert [read_frame_index(frames[index].read()) for index in (40, 0, 47)] == [52, 12, 59]


@pytest.mark.parametrize("name", FORMATS)
def test_trailing_bytes_are_not_truncation(tmp_path, name):
    path = write_indexed_video(tmp_path / name, **FORMATS[name])
    path.write_bytes(path.read_bytes() + b"TAG camera 7")
    assert len(Video(path)) == 60


def test_display_rotation_is_applied(tmp_path):
    path = remux(write_indexed_video(tmp_path / "a.mp4"), tmp_path / "b.mp4", rotation=90)
    assert Video(path).size == (128, 32)
    np.testing.assert_array_equal(Video(path)[37].read(), decode_with_opencv(path)[37])


def test_sequential_access_neither_seeks_nor_decodes_twice(tmp_path, monkeypatch):
    frames = Video(write_indexed_video(tmp_path / "a.mp4"))
    monkeypatch.delattr(video._Decoder, "_seek")
    assert all(frame.read() is frame.read() for frame in frames)


@pytest.mark.parametrize("name", FORMATS)
def test_truncated_file_is_rejected(tmp_path, name):
    path = write_indexed_video(tmp_path / name, **FORMATS[name])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 + 1])
    with pytest.raises(DataError, match=f"{name}: truncated"):
        Video(path)


@pytest.mark.parametrize("content", [b"", b"not a video" * 100], ids=["empty", "text"])
def test_invalid_file_is_rejected(tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(DataError, match=r"a\.mp4: cannot decode the video"):
        Video(tmp_path / "a.mp4")


def test_replaced_file_is_indexed_again(tmp_path):
    frames = Video(write_indexed_video(tmp_path / "a.mp4"))
    write_indexed_video(tmp_path / "a.mp4", "mpeg4", frame_count=40)
    assert read_frame_index(frames[30].read()) == 30
    with pytest.raises(DataError, match="frame 50 cannot be decoded"):
        frames[50].read()

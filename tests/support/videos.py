"""Synthetic videos whose frames encode their own index."""

import av
import numpy as np

BIT_COUNT = 8


def write_indexed_video(path, codec="libx264", *, gap=0, frame_count=60, muxer=None, **options):
    """Write the index of each frame as vertical bars, and skip `gap` timestamps at frame 20."""
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, 25, {"g": "12", "threads": "1", **options})
        stream.codec_context.width = 16 * BIT_COUNT
        stream.codec_context.height = 32
        for index in range(frame_count):
            bars = (255 * (index >> np.arange(BIT_COUNT) & 1)).astype(np.uint8).repeat(16)
            frame = av.VideoFrame.from_ndarray(np.tile(bars, (32, 1)), "gray")
            frame.pts = index + gap * (index >= 20)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_frame_index(pixels):
    return int((pixels[16, 8::16, 0] > 128) @ (1 << np.arange(BIT_COUNT)))

"""What the names of image files say: their format and their id."""

from collections.abc import Sequence

# Ultralytics' types. One that cannot be decoded is then an error, not a skipped image.
IMAGE_SUFFIXES = tuple(
    """.jpg .jpeg .jfif .mpo .png .bmp .webp .tif .tiff .avif .jp2 .jpeg2000 .pfm .dng .heic
    .heif""".split()
)


def parse_image_ids(stems: Sequence[str], count: int) -> Sequence[int]:
    """The stems as integers, if all `count` are distinct numbers; otherwise the indices."""
    numbers = [int(stem) for stem in stems if stem.isdecimal() and len(stem) < 19]
    return numbers if len(set(numbers)) == count else range(count)

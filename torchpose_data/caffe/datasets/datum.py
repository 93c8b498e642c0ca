"""Stock Caffe's Data layer: any LMDB of Datums, cropped, mirrored and scaled."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import cv2
import numpy as np
import pydantic

from ...codecs.base import PixelFormat
from ...core.affine import IDENTITY, mirror, shift
from ...core.error_collection import report_error
from ...core.errors import ConfigError, DataError
from ...core.limits import MAX_CROP_SIDE
from ...core.rng import Rng
from ...core.settings.model import (
    FilePath,
    Numbers,
    required,
    setting,
    settings_model,
    to_square_side,
)
from ...core.settings.validation import takes_settings
from ...core.settings.warning import warn
from ...crops.base import View
from ...crops.square import validate_corner
from ...datasets.base import BaseDataset, apply_overrides, broadcast_channels
from ...datasets.settings import Settings
from ...images.files import EncodedImage
from ...images.reader import DecodedImage, ImageReader
from ...loading.batching import SamplePlan
from ...rendering.plan import FinishedArray, Layer, Target
from ...samples import Field, Sample
from ...sources.base import Instances, Record
from ..formats.cpm_record import validate_supported
from ..formats.datum import Datum, read_datum
from ..formats.lmdb_reader import LmdbReader
from ..formats.mean_file import read_mean_image


@settings_model
class DatumSettings(Settings):
    source: FilePath = required("The LMDB's directory, or its `data.mdb`.", kw_only=False)
    crop_size: Annotated[
        int, pydantic.Field(ge=0, le=MAX_CROP_SIDE), pydantic.BeforeValidator(to_square_side)
    ] = setting(0, "The side of a square crop, random in training and else central; 0 for none.")
    mirror: bool = setting(False, "Flip half of the samples, in the train and test phases.")
    scale: Annotated[float, pydantic.Field(ge=-1e6, le=1e6)] = setting(
        1.0, "Multiplies `data`, after the mean."
    )
    mean_value: Numbers | None = setting(None, "Subtracted: one number, or one a stored channel.")
    mean_file: FilePath | None = setting(None, "A mean image to subtract, as `mean` writes it.")
    force_color: bool = setting(False, "Decode encoded records to three channels.")
    force_gray: bool = setting(False, "Decode encoded records to one channel.")

    def __post_init__(self) -> None:
        self._reject_with_normalization(
            scale=self.scale != 1, mean_value=self.mean_value, mean_file=self.mean_file
        )
        for first, second in (("mean_value", "mean_file"), ("force_color", "force_gray")):
            if getattr(self, first) and getattr(self, second):
                raise ConfigError(f"{first} and {second} exclude each other; set one of them")
        if self.color == "gray":
            raise ConfigError(
                'color: "gray" does not apply to Datums; for encoded ones, set force_gray'
            )
        if self.scale == 0:
            raise ConfigError("scale: 0 would make every value 0; omit it for 1")


class DatumParams(NamedTuple):
    crop: tuple[int, int] = (0, 0)  # the corner, before any flip
    flip: bool = False


class DatumLmdbDataset(BaseDataset[Sample | Any]):
    """Any Caffe LMDB of images and classes, as Caffe's Data layer gives it.

    Its draws are `crop`, the corner (x, y), and `flip`.

    Returns:
        From indexing, a `Sample`: `data` (C, H, W) float32 in the stored order of channels, and
        `label`, the record's class as an int64.

    Example:
        >>> tpd.DatumLmdbDataset("demo/lmdb", crop_size=32)[0].data.shape
        torch.Size([6, 32, 32])
    """

    settings_model = DatumSettings
    caffe_layer = "Data"
    repr_settings = ("mirror",)
    settings: DatumSettings

    @takes_settings(DatumSettings)
    def __init__(self, settings: DatumSettings) -> None:
        self.settings = settings
        self.database = LmdbReader(settings.source)
        self.pictures = ImageReader(settings)
        validate_supported(self.database)
        self._mean = None if settings.mean_file is None else read_mean_image(settings.mean_file)
        datum = self._read_first_record()
        for key in ("force_color", "force_gray", "cache_dir"):
            if getattr(settings, key) and not datum.encoded:
                warn(f"{key} does nothing: {settings.source} is not encoded")
        center = broadcast_channels("mean_value", settings.mean_value or None, 0, self.channels)
        recipe = PixelFormat("bgr", center.tolist(), settings.scale)
        self._set_input_format(recipe, self._is_uint8 and self._mean is None, self.channels)

    def __len__(self) -> int:
        return len(self.database)

    def where(self, index: int) -> str:
        return self.database.where(index)

    def identity(self, index: int) -> bytes:
        return bytes(self.database.get_value(index))

    def record(self, index: int) -> np.ndarray:
        """A record's stored values, decoded but not transformed: (h, w, C) uint8 or float32."""
        index = self._normalize_index(index)
        self._prefetch([index])
        try:
            return self._read_pixels(index, read_datum(self.database.get_value(index)))
        except DataError as error:
            raise self.locate_error(index, error) from None

    def source_image(self, index: int) -> np.ndarray:
        pixels = self.record(index)
        planes = pixels[..., :3] if self.channels >= 3 else pixels[..., :1].repeat(3, axis=2)
        return np.ascontiguousarray(planes.clip(0, 255), np.uint8)

    def _get_augmentation_keys(self) -> list[str]:
        return ["augment", "mirror"]

    def _set_augment(self) -> None:
        if self.settings.augment is not None and not self._is_uint8:
            source = self.settings.source
            raise ConfigError(f"augment: needs bytes, but {source} holds floats; remove it")
        super()._set_augment()

    def _read_first_record(self) -> Datum:
        """Set the format of all records from the first. Only `check` skips an invalid one."""
        for index in range(len(self)):
            try:
                datum = read_datum(self.database.get_value(index))
                first = self._read_pixels(index, datum)
                self.channels = first.shape[2]
                self._is_uint8 = first.dtype == np.uint8
                self._validate_pixels(first)
                size = (self.settings.crop_size or side for side in first.shape[:2])
                self.fields = self._get_fields(*size)
                return datum
            except DataError as error:
                report_error(f"{self.where(index)}: {error}")
        raise DataError(f"{self.database.name}: none of its records can be used")

    def _prefetch(self, indices: list[int]) -> None:
        if self.database.is_on_disk():
            for index in indices:
                self.database.prefetch(index)

    def _read_pixels(self, index: int, datum: Datum) -> np.ndarray:
        if not datum.encoded:
            planes = datum.get_planes()
            if planes.dtype != np.uint8 and not np.isfinite(planes).all():
                raise DataError("float_data holds NaN or infinity; build the database again")
            return planes.transpose(1, 2, 0)
        settings = self.settings
        mode = cv2.IMREAD_COLOR if settings.force_color else cv2.IMREAD_UNCHANGED
        mode = cv2.IMREAD_GRAYSCALE if settings.force_gray else mode
        return self.pictures.get_or_create(
            lambda: b"%d %d %s" % (mode, index, self.database.identity),
            lambda: _decode_as_caffe(bytes(datum.data), mode),
        )

    def _plan_sample(self, index: int, rng: Rng, overrides: dict[str, Any] | None) -> SamplePlan:
        datum = read_datum(self.database.get_value(index))
        pixels = self._read_pixels(index, datum)
        self._validate_pixels(pixels)
        size = pixels.shape[:2]
        height, width = (self.settings.crop_size or side for side in size)
        params = self._draw_params(rng, overrides, size[1] - width, size[0] - height)
        left, top = params.crop
        matrix = shift(-left, -top).then(mirror(width - 1) if params.flip else IDENTITY)
        layer = Layer("", size, DecodedImage(pixels), None, matrix)
        record = Record("", Instances(np.zeros((1, 0, 3)), None, np.array([datum.label])), index)
        view = View(matrix, (height, width), (layer,))
        sample = SamplePlan(index, record, params, view, self._get_fields(height, width))
        if self._mean is not None:
            sample.mean = layer._replace(opened_image=DecodedImage(self._mean.transpose(1, 2, 0)))
        return sample

    def _plan_targets(self, samples: Sequence[SamplePlan]) -> list[Target]:
        labels: list[Any] = [sample.record.instances.classes for sample in samples]
        return [FinishedArray("label", np.concatenate(labels, dtype=np.int64))]

    def _get_fields(self, height: int, width: int) -> dict[str, Field]:
        data = Field((self.channels, height, width), np.dtype(self.settings.data_dtype).type, True)
        return {"data": data, "label": Field((), np.int64)}

    def _validate_pixels(self, pixels: np.ndarray) -> None:
        height, width, channels = pixels.shape
        if (channels, pixels.dtype == np.uint8) != (self.channels, self._is_uint8):
            problem = (
                f"unlike the first, which has {self.channels} channels; if the records are "
                "encoded, set force_color or force_gray"
            )
        elif min(height, width) < self.settings.crop_size:
            problem = f"smaller than crop_size {self.settings.crop_size}; lower that"
        elif self._mean is not None and self._mean.shape != (channels, height, width):
            problem = f"but mean_file is {self._mean.shape}; use mean_value instead"
        else:
            return
        raise DataError(f"the record is {channels} x {height} x {width} {pixels.dtype}, {problem}")

    def _draw_params(
        self, rng: Rng, overrides: dict[str, Any] | None, max_x: int, max_y: int
    ) -> DatumParams:
        phase = self.settings.phase
        params = apply_overrides(overrides, DatumParams((max_x // 2, max_y // 2)))
        if overrides is not None or phase == "val":
            validate_corner(params.crop, max_x, max_y)
            return params
        corner = (rng.up_to(max_x), rng.up_to(max_y)) if phase == "train" else params.crop
        return DatumParams(corner, self.settings.mirror and rng.chance(0.5))


def _decode_as_caffe(data: bytes, mode: int) -> np.ndarray:
    """IMREAD_UNCHANGED keeps the channel count and ignores EXIF; the other modes apply it."""
    image = EncodedImage(data, "the encoded image")  # rejects an oversized one
    if image.jpeg and not image.seek_index():  # OpenCV would decode a damaged JPEG silently
        image.pixels()
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), mode)
    if pixels is None:
        raise DataError("the encoded image is corrupt or truncated; build the database again")
    if pixels.dtype != np.uint8:
        raise DataError(f"the encoded image is {pixels.dtype}; set force_color or force_gray")
    return np.atleast_3d(pixels)

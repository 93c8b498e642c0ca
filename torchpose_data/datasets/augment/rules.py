"""Which albumentations transforms may run on pixels whose targets are already fixed."""

from ...core.errors import ConfigError

_MOVES = (
    "would move pixels away from their joints, or change the image's size; "
    "scale, rotate, crop and flip with the dataset's own settings"
)
_SMEARS = "displaces pixels from their joints; use a blur that stays in place, such as GaussianBlur"
_LEAVES_UINT8 = (
    "does not give uint8 pixels; remove it: the dataset makes float tensors itself, "
    "and normalises with pixel_mean and pixel_std"
)
_NEEDS_MORE = "needs masks, boxes, text or other images, but augment is given only the one image"
_VOLUMES = "works on volumes, but augment is given a flat image"

# The first of a class's ancestors named here decides; None lets it run.
_REJECTIONS: dict[str, str | None] = {
    name: reason
    for reason, names in [
        (_SMEARS, "ChromaticAberration GlassBlur ZoomBlur"),
        (_LEAVES_UINT8, "Normalize ToFloat FromFloat ToTensorV2 ToTensor3D"),
        (_NEEDS_MORE, "ConstrainedCoarseDropout MaskDropout OverlayElements TextImage"),
        (_NEEDS_MORE, "FDA HistogramMatching PixelDistributionAdaptation"),
        (_VOLUMES, "Transform3D"),
        (None, "ImageOnlyTransform BaseCompose NoOp"),
        (None, "BaseDropout PixelDropout Morphological"),  # called spatial, but they move nothing
        (_MOVES, "BasicTransform"),
    ]
    for name in names.split()
}

MMPOSE_HINTS = {
    "YOLOXHSVRandomAug": "write {HSVJitter: {hue: 0.0278, saturation_shift: 30, value_shift: 30, "
    "channel_prob: 0.5}}",
    "PhotometricDistortion": "write {BrightnessContrast: {brightness: 32, p: 0.5}}, "
    "{BrightnessContrast: {contrast: [0.5, 1.5], p: 0.5}}, {HSVJitter: {hue: 0.1, "
    "saturation_gain: 0.5, channel_prob: 0.5}} and {ChannelShuffle: {p: 0.5}}",
    "Albumentation": "list its transforms directly, as {Blur: {p: 0.1}}; for CoarseDropout, write "
    "{Erase: {size: [0.2, 0.4]}}",
    "RandomFlip": "set the dataset's flip_prob",
    "RandomHalfBody": "set the dataset's half_prob",
    "RandomBBoxTransform": "set shift_max, scale_min, scale_max and max_rotate_degree",
    "TopdownAffine": "set the dataset's crop_size",
    "BottomupRandomAffine": "set the dataset's scale_min, scale_max and max_rotate_degree",
    "YOLOXMixUp": "set InstanceDataset's mixup_prob",
}


def is_albumentations_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "albumentations"


def validate_transform_class(cls: type) -> None:
    """Reject, by name, a class of transform that cannot be used."""
    reason = next(
        _REJECTIONS[ancestor.__name__]
        for ancestor in cls.__mro__
        if is_albumentations_class(ancestor) and ancestor.__name__ in _REJECTIONS
    )
    if reason is _MOVES and not is_albumentations_class(cls):
        reason = f"{_MOVES}. If it moves nothing, derive it from ImageOnlyTransform"
    if reason:
        raise ConfigError(f"augment: {cls.__name__} {reason}")

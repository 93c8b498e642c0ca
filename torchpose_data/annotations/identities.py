"""DeepLabCut's individuals and SLEAP's tracks, which `class_by="identity"` makes the classes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import ConfigError, DataError
from .instances import get_image_indices
from .model import Annotations, assign_classes

_UNREAD_PREFIX = "the identities "
_MAX_LISTED_NAMES = 5


def add_identities(
    annotations: Annotations, identities: Sequence[str], declared_names: Iterable[str]
) -> Annotations:
    """`annotations` with the identity of each instance, where "" means none.

    Args:
        declared_names: the identities that the file defines, including those without an instance.
    """
    if not any(identities):
        return annotations
    names = tuple(sorted({*identities, *declared_names} - {""}))
    listed = ", ".join(names[:_MAX_LISTED_NAMES]) + ", ..." * (len(names) > _MAX_LISTED_NAMES)
    note = f'{_UNREAD_PREFIX}{listed}; class_by="identity" makes them the classes of CenterNet'
    return replace(
        annotations,
        identities=np.array(identities),
        identity_names=names,
        unread=(*annotations.unread, note),
    )


def classify_by_identity(parts: Sequence[Annotations]) -> list[Annotations]:
    """Each source with the identities of all as its classes, sorted by name.

    Call it before the split, so that every phase has the same classes.
    """
    names = sorted({name for part in parts for name in part.identity_names})
    classified = []
    for part in parts:
        if part.identities is None:
            raise ConfigError(
                f"class_by: 'identity' requires DeepLabCut's individuals or SLEAP's tracks, and "
                f"{part.source} has none; assign them in that tool, or remove class_by"
            )
        if len(rows := np.flatnonzero(part.identities == "")):
            image = part.image_table.names[get_image_indices(part.starts).item(rows[0])]
            raise DataError(
                f"{part.source}: {len(rows):,} of {len(part.identities):,} instances have no "
                f"identity, the first in {image}; assign a track or an individual to each, or "
                "remove class_by='identity'"
            )
        unread = tuple(text for text in part.unread if _UNREAD_PREFIX not in text)
        classes = np.searchsorted(names, part.identities)
        classified.append(assign_classes(replace(part, unread=unread), classes, names))
    return classified

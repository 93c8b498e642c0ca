"""Converts the ids of Ultralytics' predictions.json to those of the annotations.

Its `image_id` is the file's stem. Its `category_id` counts from 1, or from 0 before December 2024.
"""

from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from ..annotations.model import Annotations
from ..core.errors import DataError
from .results import ResultList


def convert_ultralytics_ids(results: ResultList, annotations: Annotations) -> None:
    """Replace `results.records` with converted copies, if they are in Ultralytics' format."""
    is_yolo = annotations.protocol == "ultralytics"
    has_names = results.has_key("file_name")
    if results.has_key("image_set") or not (is_yolo or has_names):
        return
    ids_by_stem = defaultdict(list)
    for index in range(len(annotations)):
        stem = PurePosixPath(annotations.image_table.names[index]).stem
        ids_by_stem[_normalize_stem(stem)].append(annotations.image_id(index))
    stems = [_normalize_stem(record.get("image_id")) for record in results.records]
    if has_names:
        names = (PurePosixPath(str(record.get("file_name"))) for record in results.records)
        if stems != [_normalize_stem(name.stem) for name in names]:
            return
    elif not ids_by_stem.keys() >= set(stems):
        return
    elif {str(id_) for ids in ids_by_stem.values() for id_ in ids} >= set(stems):
        for row, stem in enumerate(stems):
            if stem not in map(str, ids_by_stem[stem]):
                message = "is both an image's index and another's file name; add `file_name`"
                raise results.make_error(row, f"image_id {stem} {message} to each record")
        return
    for row, stem in enumerate(stems):
        if (count := len(ids_by_stem[stem])) != 1:
            raise results.make_error(
                row,
                f"{count} images of {annotations.source} have the file stem {stem!r:.80}; "
                "expected 1. Use the split that was predicted, with unique file names",
            )
    category_ids = _map_categories(results, annotations) if is_yolo else {}
    for row, (record, stem) in enumerate(zip(results.records, stems, strict=True)):
        results.records[row] = {**record, "image_id": ids_by_stem[stem][0]}
        if (key := str(record.get("category_id"))) in category_ids:
            results.records[row]["category_id"] = category_ids[key]


def _normalize_stem(stem: Any) -> str:
    return str(stem).lstrip("0") or "0" if str(stem).isdecimal() else str(stem)


def _map_categories(results: ResultList, annotations: Annotations) -> dict[str, int | str]:
    """The annotations' category id for each one in `results`, which may also be a class name."""
    ids = annotations.category_ids
    actual = {str(record.get("category_id")) for record in results.records}
    by_base = ({str(n): id_ for n, id_ in enumerate(ids, base)} for base in (0, 1))
    candidates = [mapping for mapping in by_base if actual <= mapping.keys()]
    if len(candidates) > 1:
        raise DataError(
            f"{results.name}: category_id {', '.join(sorted(actual)):.80} may count from 0 or from "
            f"1; replace each with its class name ({', '.join(annotations.class_names):.200})"
        )
    return candidates[0] if candidates else dict(zip(annotations.class_names, ids, strict=True))

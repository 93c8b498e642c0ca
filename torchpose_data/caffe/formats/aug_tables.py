"""The angles and flips that CPMData reads under `aug_way: "table"`."""

from pathlib import Path

import numpy as np

from ...core.errors import DataError
from ...storage.text.number_lines import NumberLines, read_number_lines


def read_aug_tables(
    directory: str | Path, num_total_augs: int, total_records: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return degrees (float32) and flips (bool), each (total_records, num_total_augs)."""
    shape = (total_records, num_total_augs)
    degrees = _read_table(Path(directory), "rotate", *shape).values.reshape(shape)
    table = _read_table(Path(directory), "flip", *shape)
    flips = table.values.reshape(shape)
    table.reject_rows(
        ((flips != 0) & (flips != 1)).any(axis=1), lambda row: "a flip must be 0 or 1"
    )
    return degrees, flips == 1


def _read_table(directory: Path, kind: str, row_count: int, column_count: int) -> NumberLines:
    file = directory / f"{kind}_{column_count}_{row_count}.txt"
    if not file.is_file():
        raise DataError(
            f'{file}: no such file. aug_way "table" reads {kind}_<num_total_augs>_<records>.txt; '
            "check aug_table_dir and num_total_augs"
        )
    table = read_number_lines(file)
    counts = table.field_counts
    table.reject_rows(
        counts != column_count,
        lambda row: f"{counts[row]} values between spaces, but num_total_augs is {column_count}",
    )
    if len(counts) != row_count:
        raise DataError(
            f"{file}: {len(counts)} rows for {row_count} records; expected one row per record"
        )
    table.reject_rows(
        table.field_sizes.reshape(row_count, column_count).max(axis=1) > 1,
        lambda row: "found a comma; use spaces between numbers and points in decimals",
    )
    return table

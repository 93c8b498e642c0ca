"""The results of `check`, and their text format."""

from dataclasses import dataclass, field
from itertools import batched

from ...core.errors import escape_text
from ...sources.base import POSED, Statistics

_LINE_WIDTH = 100


@dataclass
class SplitReport:
    """The results of `check` for one split. One that could not be opened has only `faults`.

    Attributes:
        title: the dataset and its source.
        counts: samples, images, instances and the like, by name.
        dropped: instances or lines that give no sample, by the rule that dropped them.
        label_rates: by joint, the fraction of instances that have it labelled, from 0 to 1.
        classes: objects or records by class.
        notes: findings that do not prevent training, each with the setting to change.
        faults: each invalid record, with its location, the cause and the remedy.

    Example:
        >>> tpd.check("demo/val.json", show=False).splits["train"].counts["images"]
        50
    """

    title: str
    counts: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    label_rates: dict[str, float] = field(default_factory=dict)
    classes: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        tables = {
            "counts": {name: f"{n:,}" for name, n in self.counts.items()},
            "dropped, by rule": {name: f"{n:,}" for name, n in self.dropped.items()},
            "labelled, by joint": {name: f"{r:.0%}" for name, r in self.label_rates.items()},
            "classes": {name: f"{n:,}" for name, n in self.classes.items()},
        }
        lines = [self.title]
        for heading, table in tables.items():
            lines += [f"  {heading}", *_format_table(table)] if table else []
        lines += [f"  note: {note}" for note in self.notes]
        return escape_text(*lines, *(f"  fault: {fault}" for fault in self.faults))


@dataclass
class CheckReport:
    """The results of `check`. Printing it gives the command's output.

    Attributes:
        splits: a `SplitReport` by the name of each split.

    Example:
        >>> tpd.check("demo/val.json", show=False).faults
        []
    """

    splits: dict[str, SplitReport]

    @property
    def faults(self) -> list[str]:
        """The faults of all splits, without duplicates."""
        return list(dict.fromkeys(f for split in self.splits.values() for f in split.faults))

    @property
    def ok(self) -> bool:
        return not self.faults

    def __str__(self) -> str:
        count = len(self.faults)
        summary = f"{count:,} fault{'s' * (count > 1)}" if count else "no faults"
        return "\n\n".join([*(f"{name}: {split}" for name, split in self.splits.items()), summary])


def fill_report(report: SplitReport, statistics: Statistics) -> None:
    def get_section(section: str) -> dict[str, int]:
        return {name: count for (kind, name), count in statistics.items() if kind == section}

    report.counts = {name: count for name, count in get_section("count").items() if count}
    report.dropped = get_section("dropped")
    report.classes = get_section("class")
    if all(name.lstrip("-").isdecimal() for name in report.classes):
        report.classes = dict(sorted(report.classes.items(), key=lambda item: int(item[0])))
    report.notes += get_section("note")
    instance_count = statistics["count", POSED] or 1
    report.label_rates = {name: n / instance_count for name, n in get_section("joint").items()}
    if unlabelled := [name for name, rate in report.label_rates.items() if not rate]:
        report.notes.append(f"never labelled: {', '.join(unlabelled)}")
    if len(shapes := list(get_section("shape"))) > 1:
        report.notes.append(
            f"samples have {len(shapes):,} shapes, such as {shapes[0]} and {shapes[1]}; set "
            "crop_size to batch them"
        )
    # An error from opening the dataset recurs in its sample, prefixed with locations.
    reported = set(report.faults)
    for message in get_section("error"):
        parts = message.split(": ")
        if reported.isdisjoint(": ".join(parts[start:]) for start in range(len(parts))):
            report.faults.append(message)


def _format_table(table: dict[str, str]) -> list[str]:
    name_width, value_width = (max(map(len, texts)) for texts in (table, table.values()))
    cells = [f"    {name:<{name_width}}  {value:>{value_width}}" for name, value in table.items()]
    column_count = max(_LINE_WIDTH // len(cells[0]), 1) if len(cells) > 8 else 1
    return list(map("".join, batched(cells, column_count)))

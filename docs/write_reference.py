"""Writes reference/api.md from docstrings and settings: python docs/write_reference.py"""

import inspect
import re
from pathlib import Path
from typing import NamedTuple

import torchpose_data as tpd
from torchpose_data.annotations.settings import AnnotationSettings
from torchpose_data.core.settings.docs import describe_settings
from torchpose_data.datasets.settings import SkeletonSettings

PAGE = Path(__file__).parent / "reference/api.md"
HEAD = """# API reference

This page is generated from the docstrings, which `help()` shows too. A setting that several classes
share is described where it first appears. In the examples, `tpd` is `torchpose_data`, and the files
are those that `torchpose-data demo` writes."""
SHARED = {
    "Settings of every dataset": SkeletonSettings,
    "Settings of annotations": AnnotationSettings,
}
GROUPS = {  # a name belongs to the title that has the longest prefix of its module
    "Datasets": ("datasets", "caffe.datasets"),
    "Skeletons and sources": ("skeleton", "annotations", "sources"),
    "Samples and loading": ("samples", "loading", "experiment"),
    "Decoding and scoring": ("inference", "evaluation", "tools.prediction"),
    "Tools": ("tools", "caffe"),
    "Crops and codecs": ("crops", "codecs", "rendering", "core.rng"),
    "Errors": ("core.errors",),
}
# These come first in their group or table, in this order.
MAIN_NAMES = """TopDownDataset CPMDataset CPMLmdbDataset SinglePersonCPMDataset CenterNetDataset
    InstanceDataset HeatmapDataset DatumLmdbDataset ImageDataset PoseDataset Skeleton Annotations
    Source make_loader Loader load_experiment experiment_from Experiment decode_joints decode_people
    decode_boxes decode_instances predict_poses write_predictions flip_back coco_results
    merge_results evaluate check preview save_preview draw_objects build_lmdb
    import_prototxt export_prototxt export read_export to_blobs compute_mean Crop BoxCrop PersonCrop
    WholeImageCrop MosaicCrop Rng Codec""".split()
MAIN_SETTINGS = """phase meta skeleton images val_fraction target crop_size cropsize outsize stride
    sigma scale_by target_dist boxes min_box_score augment color pixel_mean pixel_std""".split()
# Methods that the package's own layers call on each other.
INTERNAL_METHODS = """caffe_channels from_settings located placed joint_indices mask_identity
    get_loader_keywords resolve_split is_derived_box draw_rows locate_error
    transform_instances""".split()
MIN_SHARED_ROWS = 6  # fewer shared rows are repeated instead of linked
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)


class Row(NamedTuple):
    name: str
    default: str
    text: str


def format_link(title):
    label = f"`{title}`" if " " not in title else title.lower()
    return f"[{label}](#{title.lower().replace(' ', '-')})"


def get_rank(name, main):
    return main.index(name) if name in main else len(main)


def sort_main_first(rows):
    """Required settings, then the main ones, then the rest in their original order."""
    return sorted(rows, key=lambda row: get_rank(row.name, MAIN_SETTINGS) if row.default else -1)


def format_table(rows, heading):
    has_defaults = any(row.default for row in rows)
    lines = [f"| {heading} | {'default | ' * has_defaults}meaning |"]
    lines.append("|---" * (2 + has_defaults) + "|")
    for name, default, text in rows:
        cell = f"{default and f'`{default}`'} | " * has_defaults
        text = re.sub(r"^[a-z]{2}|^a ", lambda start: start[0].capitalize(), text)
        lines.append(f"| `{name}` | {cell}{text} |")
    return "\n".join(lines) if rows else ""


def parse_rows(body):
    """A row for each item of a docstring's section."""
    item = re.compile(r"(.+?)(?: \(default (.*?)\))?: (.*)")
    texts = (" ".join(text.split()) for text in re.split(r"\n(?=\S)", body))
    return [Row(*item.fullmatch(text).groups("")) for text in texts]


def format_arguments(name, rows, printed):
    """A table of the rows that are new, and links to the rest. `printed` has rows by heading."""
    groups, links = [], []
    for title, earlier in printed.items():
        same = [row for row in rows if row in earlier]
        if len(same) >= MIN_SHARED_ROWS:
            rows = [row for row in rows if row not in earlier]
            if title in SHARED and len(same) > len(earlier) / 2:
                groups.append(format_link(title))
            else:
                names = ", ".join(f"`{row.name}`" for row in same)
                links.append(f"These are as in {format_link(title)}: {names}.")
    printed[name] = rows
    if groups:
        links.append(f"It also takes the {' and the '.join(groups)}.")
    return [format_table(rows, "argument"), "\n".join(links)]


def format_docstring(name, value, printed):
    head, *rest = SECTION.split(inspect.getdoc(value))
    yield head.strip()
    for title, indented in zip(rest[::2], rest[1::2], strict=True):
        body = inspect.cleandoc("\n" + indented)
        if title == "Example":
            yield f"```pycon\n{body}\n```"
        elif title in ("Returns", "Raises"):
            yield f"**{title}.** {' '.join(body.split())}"
        elif title == "Attributes" or (inspect.isclass(value) and issubclass(value, tuple)):
            yield format_table(parse_rows(body), "attribute")
        else:
            order = sort_main_first if hasattr(value, "settings_model") else list
            yield from format_arguments(name, order(parse_rows(body)), printed)


def get_method_names(value):
    """A dataset's usual methods are listed under PoseDataset, and a part's under its base class."""
    if issubclass(value, (tpd.Source, tpd.Crop, tpd.Codec)):
        return set(vars(value)) if value in (tpd.Source, tpd.Crop, tpd.Codec) else set()
    if value is tpd.PoseDataset:
        return set(dir(value)) - {"identity", "label_digest"}
    if get_group_title(value) == "Datasets":
        return set(dir(value)) - set(dir(tpd.PoseDataset))
    return set(vars(value))


def format_methods(value):
    for name in sorted(get_method_names(value) - set(INTERNAL_METHODS)):
        member = getattr(value, name)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if is_method and not name.startswith("_") and (text := inspect.getdoc(member)):
            parameters = inspect.signature(member).parameters.values()
            names = ["**" * (p.kind is p.VAR_KEYWORD) + p.name for p in parameters]
            summary = " ".join(text.split("\n\n")[0].split())
            yield f"- `{name}({', '.join(n for n in names if n != 'self')})`: {summary}"


def get_group_title(value):
    module = value.__module__.removeprefix("torchpose_data.") + "."
    titles = {prefix: title for title, prefixes in GROUPS.items() for prefix in prefixes}
    return titles[max((prefix for prefix in titles if module.startswith(f"{prefix}.")), key=len)]


def render_reference():
    groups = {title: [] for title in GROUPS}
    for name in sorted(tpd.__all__, key=lambda name: get_rank(name, MAIN_NAMES)):
        if callable(value := getattr(tpd, name)):
            groups[get_group_title(value)].append(name)
    contents = (
        f"- **{title}:** {', '.join(map(format_link, names))}" for title, names in groups.items()
    )
    parts, printed = [HEAD, "\n".join(contents)], {}
    for title, model in SHARED.items():
        printed[title] = sort_main_first(map(Row._make, describe_settings(model)))
        parts += [f"## {title}", format_table(printed[title], "setting")]
    for title, names in groups.items():
        parts.append(f"## {title}")
        for name in names:
            value = getattr(tpd, name)
            parts += [f"### {name}", *format_docstring(name, value, printed)]
            parts += ["\n".join(format_methods(value))] if inspect.isclass(value) else []
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_reference(), encoding="utf-8")

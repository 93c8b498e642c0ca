"""Each Caffe data layer's conversion between its prototxt block and dataset settings."""

import os
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from ...core.errors import DataError
from ...crops.person import apply_scale_defaults
from ...datasets.cpm import BODIES_BY_PARTS, RECIPE, infer_caffe_skeleton
from ...skeleton.presets import OPENPOSE_PRESETS
from ...storage.local import open_regular
from ..formats import cpm_record
from ..formats.box_list import read_box_list
from ..formats.datum import Datum
from ..formats.lmdb_reader import LmdbReader
from ..formats.pose_list import read_pose_list
from ..formats.prototxt import schema
from ..formats.prototxt.net import read_param_str
from ..sources.lmdb import load_saved_skeleton
from .reader import LayerReader
from .writer import LayerWriter

# With these, the TRAIN phase samples nothing at random, so it equals phase="val".
_DETERMINISTIC = {
    "scale_prob": 0, "max_rotate_degree": 0, "center_perterb_max": 0, "flip_prob": 0,
    "aug_way": "rand",
}  # fmt: skip
_STRIDE_NOTE = "the original layer aligns its part affinity fields only at a stride of 8"


class Layer(ABC):
    type: str  # the `type` field of a prototxt
    color = "bgr"
    shuffles = False

    @abstractmethod
    def read(self, reader: LayerReader) -> None:
        """Convert the layer's block to settings."""

    @abstractmethod
    def write(self, writer: LayerWriter) -> None:
        """Convert settings to the layer's block, and report those that Caffe cannot run."""

    def get_phases(self, settings: dict[str, Any], is_train: bool) -> tuple[str, ...]:
        """Return the dataset phases that reproduce the layer in Caffe's TRAIN or TEST phase.

        The first is chosen unless the split's name implies another of them.
        """
        return "train", "val", "test"


class _CPMLayer(Layer):
    type = "CPMData"
    database_block: str
    transform_block: str
    parameters: dict[str, schema.Spec]
    planes: int  # of the records that the original layer runs on
    part_counts: tuple[int, ...]  # the values of num_parts that it knows
    recipe: ClassVar[dict[str, float]] = {}  # the defaults in which it differs from OpenPose's

    def read(self, reader: LayerReader) -> None:
        reader.read_database(self.database_block)
        transform = reader.block[self.transform_block]
        add_note = partial(reader.add_note, transform)
        datum = _read_first_datum(reader.source)
        reader.skip_visualization(transform, "visualize")
        if datum and datum.encoded:
            reader.kind = "Data"
            reader.copy_fields(transform, schema.TRANSFORM)
            add_note(None, "the records are encoded, so this is Caffe's Data layer")
            return
        reader.copy_fields(transform, self.parameters)
        for key in transform.get_lines(schema.TRANSFORM):
            _ = transform[key]
            add_note(key, f"{key} is read only for encoded records; it is omitted")
        if (parts := reader.dataset["num_parts"]) not in self.part_counts:
            message = f"only {self.part_counts} are built in; add a `skeleton`"
            add_note("num_parts", f"num_parts is {parts}, and {message}")
        if reader.dataset["aug_way"] == "table":
            reader.dataset["aug_table_dir"] = reader.rebase_path(".")
            add_note("aug_way", "check aug_table_dir, the directory of the tables")

    def write(self, writer: LayerWriter) -> None:
        settings = writer.settings
        datum = _read_first_datum(settings.source)
        if settings.phase == "test":
            writer.add_error("phase", "CPMData crashes on full images; use a val split or --split")
        if datum and datum.channels != self.planes:
            message = f"its records have {datum.channels} planes, and the layer needs {self.planes}"
            writer.add_error("source", message)
        defaults = apply_scale_defaults(settings, True, **self.recipe)
        for key in self.parameters:
            if writer.unwritten[key] is None:
                writer.unwritten[key] = getattr(defaults, key)
        del writer.unwritten["crop_size"]  # crop_size_x and crop_size_y are equivalent
        writer.set_layer_phase("TRAIN")
        writer.fields[self.database_block] = writer.build_data_param()
        deterministic = _DETERMINISTIC if settings.phase == "val" else {}
        writer.fields[self.transform_block] = writer.pop_settings(self.parameters) | deterministic
        if writer.unwritten.pop("aug_table_dir") is not None and settings.phase == "train":
            writer.add_note(
                f"aug_table_dir: copy the tables in {settings.aug_table_dir} to where Caffe runs"
            )

    def get_phases(self, settings: dict[str, Any], is_train: bool) -> tuple[str, ...]:
        if not is_train:
            return ("test",)
        return ("train", "val") if _DETERMINISTIC.items() <= settings.items() else ("train",)


class CPMData(_CPMLayer):
    database_block = "data_param"
    transform_block = "cpm_transform_param"
    parameters = schema.CPM
    planes = 6
    part_counts = tuple(preset.num_parts for preset in OPENPOSE_PRESETS.values())

    def read(self, reader: LayerReader) -> None:
        super().read(reader)
        if (stride := reader.dataset.get("stride", 8)) != 8:
            note = f"stride is {stride}; {_STRIDE_NOTE}, so the targets differ"
            reader.add_note(reader.block[self.transform_block], "stride", note)

    def write(self, writer: LayerWriter) -> None:
        settings = writer.settings
        saved = load_saved_skeleton(settings.source)
        preset = writer.unwritten.pop("skeleton") or saved or infer_caffe_skeleton(settings)
        if preset not in OPENPOSE_PRESETS.values() or saved not in (None, preset):
            writer.add_error("skeleton", "CPMData knows only COCO's and MPII's, in their own order")
        if not settings.transform_body_joint:
            writer.add_error("transform_body_joint", "false corrupts the original layer's memory")
        if settings.stride != 8:
            writer.add_note(f"stride: {_STRIDE_NOTE}")
        writer.unwritten["num_parts"] = settings.num_parts or preset.num_parts
        writer.unwritten["np_in_lmdb"] = settings.np_in_lmdb or len(preset.stored)
        super().write(writer)


class SinglePersonCPMData(_CPMLayer):
    database_block = "cpmdata_param"
    transform_block = "transform_param"
    parameters = schema.SINGLE_PERSON_CPM
    planes = 4
    part_counts = tuple(BODIES_BY_PARTS)
    recipe = RECIPE

    def write(self, writer: LayerWriter) -> None:
        settings = writer.settings
        datum = _read_first_datum(settings.source)
        name = cpm_record.read_dataset_name(datum) if datum else ""
        is_flic = settings.np_in_lmdb == 9 or name.startswith("FLIC")
        parts = settings.num_parts or (9 if is_flic else 14)
        has_other_joints = name.startswith("COCO") or load_saved_skeleton(settings.source)
        if parts not in self.part_counts or has_other_joints:
            writer.add_error("num_parts", "the layer knows only MPII's 14 and 28, and FLIC's 9")
        writer.unwritten["num_parts"] = parts
        writer.unwritten["np_in_lmdb"] = settings.np_in_lmdb or (9 if parts == 9 else 16)
        super().write(writer)


def _read_first_datum(source: Path) -> Datum | None:
    """Return None if the database cannot be opened: it may exist only where Caffe runs."""
    try:
        database = LmdbReader(source)
        datum = cpm_record.read_first_datum(database)
    except DataError:
        return None
    cpm_record.validate_supported(database)
    return datum


class DataHeatmap(Layer):
    type = "DataHeatmap"
    color = "rgb"

    def read(self, reader: LayerReader) -> None:
        parameters = reader.block["heatmap_data_param"]
        for key in ("source", "cropsize", "outsize"):
            parameters.get_required(key)
        reader.find_root(parameters, "source", parameters["source"])
        reader.copy_fields(parameters, schema.HEATMAP)
        reader.read_batch_size(parameters, "batchsize")
        reader.skip_visualization(reader.block, "visualise")
        if "root_img_dir" not in reader.dataset:
            reader.find_images("root_img_dir", read_pose_list)

    def write(self, writer: LayerWriter) -> None:
        settings = writer.settings
        writer.unwritten |= {
            "root_img_dir": os.path.join(settings.root_img_dir or settings.source.parent, ""),
            "labelinds": ",".join(map(str, settings.labelinds)) or None,
            "random_crop": settings.random_crop and settings.phase == "train",
        }
        if settings.multfact % 1:
            writer.add_error("multfact", f"DataHeatmap needs an integer; got {settings.multfact}")
        if settings.label_width != settings.label_height:
            writer.add_error("label_width", "the original layer scrambles maps that are not square")
        with suppress(OSError):  # the list may be on the machine that Caffe runs on
            _validate_list_fields(writer)
        batch = {"batchsize": writer.loader.batch_size}
        writer.fields["heatmap_data_param"] = writer.pop_settings(schema.HEATMAP) | batch

    def get_phases(self, settings: dict[str, Any], is_train: bool) -> tuple[str, ...]:
        # The layer ignores its phase.
        return ("train",) if settings["random_crop"] else super().get_phases(settings, is_train)


def _validate_list_fields(writer: LayerWriter) -> None:
    with open_regular(writer.settings.source) as file:
        lines = file.read().splitlines()
    for number, line in enumerate(lines, 1):
        if len(line.split()) not in (0, 4) or line.startswith(BOM_UTF8):
            writer.add_error(
                "source",
                f"{writer.settings.source}, line {number}: the original layer needs plain text "
                "with exactly four fields a line; write `path x,y,x,y,... 0,0,0,0,0 0`",
            )
            return


class CenterNet(Layer):
    type = "Python"
    shuffles = True

    def read(self, reader: LayerReader) -> None:
        python = reader.block["python_param"]
        _ = python["module"], python["layer"]
        values = read_param_str(python)
        reader.lines = dict.fromkeys(values, python.get_lines(["param_str"])["param_str"])
        for key in ("source", "batch_size"):
            if key not in values:
                raise python.make_error("param_str", f"param_str has no {key}; add it")
        source = values.pop("source")
        reader.loader["batch_size"] = values.pop("batch_size")
        if not (isinstance(source, str) and source and source.isprintable()):
            message = f"found {source!r:.200}; write a path, with forward slashes"
            raise python.make_error("param_str", f"param_str: source: {message}")
        reader.find_root(python, "param_str", source)
        reader.dataset |= {"source": reader.resolve_path(python, "param_str", source)}
        reader.dataset |= schema.CENTERNET | values
        reader.find_images("images", read_box_list)

    def write(self, writer: LayerWriter) -> None:
        settings = writer.settings
        unwritten = writer.unwritten
        images = unwritten.pop("images") or settings.source.parent
        writer.add_note(f"run Caffe in {images}, to find the images")
        writer.add_note("set `module` and `layer` to the names of your copy of the layer")
        if settings.phase != "train":  # where they have no effect
            writer.pop_settings("scale_min scale_max shift_max flip_prob max_rotate_degree".split())
        if not settings.landmarks:
            del unwritten["landmarks"]
        unwritten["crop_size"] = list(settings.crop_size)
        unwritten["num_classes"] = settings.num_classes or 1
        values = {"source": str(unwritten.pop("source")), "batch_size": writer.loader.batch_size}
        writer.fields["top"] = schema.CENTERNET_TOPS
        writer.fields["python_param"] = {
            "module": "centernet_data_layer",
            "layer": "CenterNetDataLayer",
            "param_str": repr(values | writer.pop_settings(schema.CENTERNET)),
        }


class Data(Layer):
    type = "Data"

    def read(self, reader: LayerReader) -> None:
        database = reader.read_database()
        reader.copy_fields(reader.block["transform_param"], schema.TRANSFORM)
        if reader.layer.is_old:  # Caffe moves these over when it upgrades the net
            specs = {key: spec for key, spec in schema.OLD_TRANSFORM.items() if key in database}
            reader.copy_fields(database, specs)

    def write(self, writer: LayerWriter) -> None:
        settings = writer.settings
        writer.unwritten["mirror"] = settings.mirror and settings.phase != "val"
        writer.set_layer_phase("TRAIN" if settings.phase == "train" else "TEST")
        writer.fields["data_param"] = writer.build_data_param()
        writer.fields["transform_param"] = writer.pop_settings(schema.TRANSFORM)

    def get_phases(self, settings: dict[str, Any], is_train: bool) -> tuple[str, ...]:
        unflipped = () if settings["mirror"] else ("val",)
        if settings["crop_size"]:
            return ("train",) if is_train else ("test", *unflipped)
        return "train", "test", *unflipped


# Keyed by the `caffe_layer` of a dataset class.
LAYERS: dict[str, Layer] = {
    layer_type.__name__: layer_type()
    for layer_type in (CPMData, SinglePersonCPMData, DataHeatmap, CenterNet, Data)
}

"""The fields of Caffe's data layers, with caffe.proto's types and defaults."""

from typing import Any, NamedTuple


class Spec(NamedTuple):
    kind: str | tuple[str, ...]  # a key of BLOCKS, a scalar type, or an enum's names
    default: Any = None
    repeated: bool = False


PHASE = ("TRAIN", "TEST")
PATH, TEXT, UINT, INT, FLOAT = (Spec(kind) for kind in ("path", "text", "uint", "int", "float"))
OFF, ON = Spec("bool", False), Spec("bool", True)

TRANSFORM = {
    "scale": Spec("float", 1),
    "mirror": OFF,
    "crop_size": Spec("uint", 0),
    "mean_file": PATH,
    "mean_value": Spec("float", repeated=True),
    "force_color": OFF,
    "force_gray": OFF,
}
CPM = {
    "num_parts": Spec("uint", 14),
    "np_in_lmdb": Spec("uint", 16),
    "transform_body_joint": ON,
    "stride": Spec("uint", 4),
    "crop_size_x": Spec("uint", 368),
    "crop_size_y": Spec("uint", 368),
    "sigma": Spec("float", 7),
    "target_dist": Spec("float", 1),
    "scale_prob": Spec("float", 0.5),
    "scale_min": Spec("float", 0.9),
    "scale_max": Spec("float", 1.1),
    "max_rotate_degree": Spec("float", 5),
    "center_perterb_max": Spec("float", 10),
    "flip_prob": Spec("float", 0.5),
    "do_clahe": OFF,
    "clahe_tile_size": Spec("float", 8),
    "clahe_clip_limit": Spec("float", 4),
    "gray": Spec("uint", 0),
    "aug_way": Spec("text", "rand"),
    "num_total_augs": Spec("uint", 82),
}
SINGLE_PERSON_CPM = CPM | {"sigma_center": Spec("float", 21), "put_gaussian": ON}
HEATMAP = {
    "source": PATH,
    "root_img_dir": PATH,
    "cropsize": UINT,  # caffe.proto's 0, for this and the next, stops Caffe
    "outsize": UINT,
    "label_width": Spec("uint", 1),
    "label_height": Spec("uint", 1),
    "random_crop": OFF,
    "angle_max": Spec("float", 0),
    "flip_joint_labels": ON,
    "dont_flip_first": ON,
    "labelinds": TEXT,
    "multfact": Spec("uint", 1),
    "scale": Spec("float", 1),
    "segmentation": OFF,
    "meanfile": PATH,
    "sample_per_cluster": OFF,
}
# The keys of the CenterNet layer's `param_str`, besides `source` and `batch_size`.
CENTERNET = {"crop_size": [512, 512], "stride": 4, "num_classes": 1}
CENTERNET_TOPS = ("data", "centermap", "xy_offset", "wh", "pts_offset")
# What `layers {}`, unlike `layer {}`, may still have in `data_param`.
OLD_TRANSFORM = {key: TRANSFORM[key] for key in ("scale", "mirror", "crop_size", "mean_file")}

_RULE = Spec("rule", repeated=True)
_OTHER_BLOCKS = "image_data_param hdf5_data_param memory_data_param window_data_param input_param"
_OTHER_LISTS = "bottom loss_weight propagate_down param blobs blobs_lr weight_decay"

BLOCKS: dict[str, dict[str, Spec]] = {
    "layer": {
        "name": TEXT,
        "type": Spec("any"),
        "top": Spec("text", repeated=True),
        "phase": Spec(PHASE),
        "include": _RULE,
        "exclude": _RULE,
        "visualise": OFF,
        "visualise_channel": UINT,
        "data_param": Spec("data_param"),
        "transform_param": Spec("transform_param"),
        "cpm_transform_param": Spec("cpm_transform_param"),
        "heatmap_data_param": Spec("heatmap_data_param"),
        "python_param": Spec("python_param"),
        **dict.fromkeys(_OTHER_BLOCKS.split(), Spec("any")),
        **dict.fromkeys(_OTHER_LISTS.split(), Spec("any", repeated=True)),
    },
    "rule": {
        "phase": Spec(PHASE),
        "min_level": INT,
        "max_level": INT,
        "stage": Spec("text", repeated=True),
        "not_stage": Spec("text", repeated=True),
    },
    "data_param": {
        "source": PATH,
        "batch_size": UINT,
        "backend": Spec(("LEVELDB", "LMDB")),
        "prefetch": UINT,
        "rand_skip": UINT,
        "force_encoded_color": OFF,
        **OLD_TRANSFORM,
    },
    "transform_param": TRANSFORM,
    "cpm_transform_param": {
        **CPM,
        "visualize": OFF,
        **TRANSFORM,
        **dict.fromkeys(("scale_cvg", "bbox_norm_factor", "sigma_center"), FLOAT),
        **dict.fromkeys(("max_cvg_len", "min_cvg_len"), UINT),
        **dict.fromkeys(("coverage", "img_header"), TEXT),
        "opaque_coverage": ON,
    },
    "heatmap_data_param": {
        **HEATMAP,
        "batchsize": UINT,
        "num_channels": UINT,
        "crop_meanfile": TEXT,
    },
    "python_param": {"module": TEXT, "layer": TEXT, "param_str": TEXT, "share_in_parallel": OFF},
}
# The single-person fork keeps its database in `cpmdata_param`, and the rest in `transform_param`.
SINGLE_PERSON_BLOCKS = {
    **BLOCKS,
    "layer": BLOCKS["layer"] | {"cpmdata_param": Spec("cpmdata_param")},
    "cpmdata_param": BLOCKS["data_param"]
    | {"backend": Spec(("LEVELDB", "LMDB"), "LMDB"), "lbl_source": TEXT},
    "transform_param": BLOCKS["cpm_transform_param"] | SINGLE_PERSON_CPM,
}
NET_FIELDS = "layer layers name input input_shape input_dim force_backward state debug_info".split()

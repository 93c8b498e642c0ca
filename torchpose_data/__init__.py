"""Training data for pose estimation in PyTorch: top-down, OpenPose, CenterNet and heatmaps."""

from .annotations.model import Annotations
from .caffe.build import BuildReport, build_lmdb
from .caffe.datasets.datum import DatumLmdbDataset
from .caffe.datasets.heatmap import HeatmapDataset
from .caffe.export import Export, ExportReport, export, read_export, to_blobs
from .caffe.means import compute_mean
from .caffe.prototxt import ExportedLayers, ImportedNet, export_prototxt, import_prototxt
from .codecs.base import Codec
from .codecs.centernet import CenterNetCodec
from .codecs.cpm import SinglePersonCPMCodec
from .codecs.instance_list import InstanceCodec, flatten_instances
from .codecs.openpose import CPMLabel, OpenPoseCodec
from .codecs.outputs import Detections
from .codecs.top_down import CoordinateCodec, DarkCodec, MSRACodec, SimCCCodec, UDPCodec
from .core.errors import ConfigError, DataError
from .core.rng import Rng
from .crops.base import Crop
from .crops.box import BoxCrop
from .crops.mosaic import MosaicCrop
from .crops.person import PersonCrop
from .crops.whole import WholeImageCrop
from .datasets.augment.steps import BrightnessContrast, Erase, HSVJitter
from .datasets.centernet import CenterNetDataset
from .datasets.cpm import CPMDataset, CPMLmdbDataset, SinglePersonCPMDataset
from .datasets.instances import InstanceDataset
from .datasets.pose import PoseDataset
from .datasets.top_down import TopDownDataset
from .datasets.unlabelled import ImageDataset
from .evaluation.evaluate import evaluate
from .evaluation.results import merge_results
from .evaluation.scores import Scores
from .experiment import Experiment, experiment_from, load_experiment
from .inference.coco import coco_results
from .inference.decoders import (
    decode_boxes,
    decode_instances,
    decode_joints,
    decode_people,
    flip_back,
)
from .inference.tracking import Predictions
from .loading.dataset import Inspection
from .loading.loader import Loader, make_loader
from .samples import CenterNetSample, Field, InstanceMeta, InstanceSample, Meta, Sample
from .skeleton.model import Skeleton
from .sources.base import Instances, Record, Source
from .tools.check import CheckReport, SplitReport, check
from .tools.drawing import draw_objects
from .tools.prediction.predict import predict_poses
from .tools.prediction.writers import write_predictions
from .tools.preview import preview, save_preview
from .version import __version__

__all__ = [
    "Annotations",
    "BoxCrop",
    "BrightnessContrast",
    "BuildReport",
    "CPMDataset",
    "CPMLabel",
    "CPMLmdbDataset",
    "CenterNetCodec",
    "CenterNetDataset",
    "CenterNetSample",
    "CheckReport",
    "Codec",
    "ConfigError",
    "CoordinateCodec",
    "Crop",
    "DarkCodec",
    "DataError",
    "DatumLmdbDataset",
    "Detections",
    "Erase",
    "Experiment",
    "Export",
    "ExportReport",
    "ExportedLayers",
    "Field",
    "HSVJitter",
    "HeatmapDataset",
    "ImageDataset",
    "ImportedNet",
    "Inspection",
    "InstanceCodec",
    "InstanceDataset",
    "InstanceMeta",
    "InstanceSample",
    "Instances",
    "Loader",
    "MSRACodec",
    "Meta",
    "MosaicCrop",
    "OpenPoseCodec",
    "PersonCrop",
    "PoseDataset",
    "Predictions",
    "Record",
    "Rng",
    "Sample",
    "Scores",
    "SimCCCodec",
    "SinglePersonCPMCodec",
    "SinglePersonCPMDataset",
    "Skeleton",
    "Source",
    "SplitReport",
    "TopDownDataset",
    "UDPCodec",
    "WholeImageCrop",
    "__version__",
    "build_lmdb",
    "check",
    "coco_results",
    "compute_mean",
    "decode_boxes",
    "decode_instances",
    "decode_joints",
    "decode_people",
    "draw_objects",
    "evaluate",
    "experiment_from",
    "export",
    "export_prototxt",
    "flatten_instances",
    "flip_back",
    "import_prototxt",
    "load_experiment",
    "make_loader",
    "merge_results",
    "predict_poses",
    "preview",
    "read_export",
    "save_preview",
    "to_blobs",
    "write_predictions",
]

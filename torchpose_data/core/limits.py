"""The largest inputs accepted. Larger ones are rejected before memory is allocated."""

MAX_IMAGE_SIDE = 32_000  # OpenCV's warps index pixels with 16 bits
MAX_IMAGE_PIXELS = 150_000_000
MAX_IMAGE_FILE_BYTES = 2**30
MAX_CROP_SIDE = 8_192
MAX_SAMPLE_VALUES = 2**28  # in one tensor of one sample: 1 GiB of float32
MAX_JOINTS = 1_024
MAX_LIMBS = 4_096
MAX_CLASSES = 65_536
MAX_OBJECTS_PER_IMAGE = 10_000
MAX_COORDINATE = 1e6  # pixels, either side of 0
MAX_SCALE = 1_000  # source to input, enlarging or shrinking
MAX_TEXT_BYTES = 5 * 2**29  # a JSON file, list or table: ten times COCO's training keypoints
MAX_LABEL_FILE_BYTES = 16 * 2**20  # the YOLO labels of one image
MAX_CONFIG_BYTES = 16 * 2**20  # a YAML or prototxt file
MAX_CONFIG_DEPTH = 32
MAX_CONFIG_NODES = 200_000  # with aliases expanded
MAX_SPLITS = 256  # of an experiment, and data layers of a net
MAX_PROTOTXT_LINE = 2**20  # characters; protobuf's tokenizer takes memory for each
MAX_PATH_CHARACTERS = 4_096  # in an experiment or a prototxt
MAX_PARAM_STR = 20_000  # characters
MAX_LINE_CHARACTERS = 2**22  # in a list of images or a table of numbers
MAX_BLOB_BYTES = 2**31 - 1  # protobuf's own limit on a message
MAX_POLYGON_LENGTH = 2_000_000  # pixels around one polygon; pycocotools visits five points in each

"""Contact sheets of predictions."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import torchpose_data as tpd

MIN_SCORE = 0.3  # the score from which an instance is drawn
COLUMNS = 4
PANEL_SIZE = (480, 360)


def draw_contact_sheet(dataset, samples):
    """`samples` are pairs of an index, and the joints or `Detections` that were decoded there."""
    panels = []
    for index, decoded in samples:
        joints, boxes = decoded, None
        if isinstance(decoded, tpd.Detections):
            is_confident = decoded.scores >= MIN_SCORE
            joints, boxes = decoded.joints[is_confident], decoded.boxes[is_confident]
        image = dataset.source_image(index)
        panels.append(tpd.draw_objects(image, joints, dataset.skeleton, boxes=boxes))
    return tile_panels(panels)


def tile_panels(panels):
    width, height = PANEL_SIZE
    rows = (len(panels) + COLUMNS - 1) // COLUMNS
    sheet = Image.new("RGB", (min(len(panels), COLUMNS) * width, rows * height))
    for n, panel in enumerate(panels):
        sheet.paste(ImageOps.pad(panel, PANEL_SIZE), (n % COLUMNS * width, n // COLUMNS * height))
    return sheet


def draw_tracks(predictions):
    """The path of each track's centre, then eleven evenly spaced frames with their joints."""
    dataset = predictions.dataset
    panels = [tpd.draw_objects(dataset.source_image(0))]
    for track, boxes in enumerate(predictions.boxes.swapaxes(0, 1)):
        centres = boxes[np.isfinite(boxes[:, 0])].reshape(-1, 2, 2).mean(1)
        colour = f"hsv({137 * track % 360}, 90%, 90%)"
        ImageDraw.Draw(panels[0]).line(centres.ravel().tolist(), colour, width=2)
    for frame in np.unique(np.linspace(0, len(dataset) - 1, 11).astype(int)).tolist():
        image = dataset.source_image(frame)
        panels.append(tpd.draw_objects(image, predictions.joints[frame], dataset.skeleton))
    return tile_panels(panels)

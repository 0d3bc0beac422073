"""Train a decoder on the training images, and score the test images whole."""

import io

import numpy as np
from PIL import Image
from skimage.segmentation import find_boundaries

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition
from histopick.evaluation.task import Task
from histopick.methods.nuclei import instances, planning
from histopick.methods.nuclei.light import LightSegmenter
from histopick.methods.nuclei.paper import PaperSegmenter
from histopick.methods.nuclei.samples import Samples
from histopick.schemas.settings import NucleiSettings
from histopick.scores.instances import Overlaps
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions, mean_of, score

METRICS = {name: mean_of(name) for name in ("aji", "pq", "dice")}
OVERLAYS, OVERLAY_SIDE = 3, 400
TRUE_COLOUR, PREDICTED_COLOUR = (0, 255, 255), (255, 220, 0)  # apart for colour-blind eyes too
MPP_BETWEEN_40X_AND_20X = 0.35


def evaluate(task: Task, settings: NucleiSettings) -> Outcome:
    index = task.index(settings.tiles)
    splits = planning.splits(index, settings, task.seed)
    repeats, pictures = zip(*(_predict(task, parts, settings) for parts in splits), strict=True)
    outcome = score(repeats, METRICS, index.groups, task.seed)
    outcome.files = pictures[0]
    return outcome


def _predict(
    task: Task, parts: Partition, settings: NucleiSettings
) -> tuple[Predictions, dict[str, bytes]]:
    """Return each test image's scores, and overlays of the first few."""
    samples = Samples(task.dataset, settings, task.embedder.encoder.stride)
    precision = task.protocol.precision if settings.mixed_precision else "float32"
    segmenter = (
        LightSegmenter(task, samples, settings.light, parts.seed)
        if settings.decoder == "light"
        else PaperSegmenter(task, samples, settings.paper, parts.seed, precision)
    )
    with task.turn():
        segmenter.fit(parts)

    mpp = (task.dataset.manifest.mpp or 0.25) * settings.shrink
    scale = instances.AT_40X if mpp < MPP_BETWEEN_40X_AND_20X else instances.AT_20X
    rows = []
    files: dict[str, bytes] = {}
    for item in parts.test:
        image, true = samples[item]
        predicted = segmenter.segment(image, scale)
        overlaps = Overlaps.of(true, predicted)
        rows.append((overlaps.aji(), overlaps.panoptic_quality(), overlaps.foreground_dice()))
        if true.any() and len(files) < OVERLAYS:
            files[f"overlay-{len(files) + 1}.png"] = overlay(image, true, predicted)

    by_image = dict(zip(METRICS, np.transpose(rows), strict=True))
    details = {"images": len(rows), "empty_images": int(np.isnan(by_image["aji"]).sum())}
    return Predictions(parts.test, by_image, details), files


def overlay(image: Array, true: Array, predicted: Array) -> bytes:
    """Return a PNG of the image's top left corner, enlarged, with both label maps' outlines."""
    picture, true, predicted = (
        array[:OVERLAY_SIDE, :OVERLAY_SIDE].repeat(2, axis=0).repeat(2, axis=1)
        for array in (image, true, predicted)
    )
    picture[find_boundaries(true, mode="inner")] = TRUE_COLOUR
    picture[find_boundaries(predicted, mode="inner")] = PREDICTED_COLOUR
    Image.fromarray(picture).save(png := io.BytesIO(), "PNG")
    return png.getvalue()

"""Pixels as a viewer shows them, and labels where they were drawn."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from histopick import InputError
from histopick.datasets.images import read_image
from histopick.datasets.masks import read_labels
from histopick.datasets.slide import open_slide
from histopick.slides.regions import tissue_mask
from tools.fixtures.miniatures import write_tile
from tools.fixtures.tasks import packed

PIXELS = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
PLANES, DEEP = PIXELS.transpose(2, 0, 1), PIXELS.astype(np.uint16)
RAMPS = np.eye(3, dtype=np.uint8)[:, :, None] * np.arange(256, dtype=np.uint8)
TIFFS = {
    "planar": (PLANES, {"photometric": "rgb", "planarconfig": "separate"}),
    "imagej": (PLANES, {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite"}}),
    "imagej in other colours": (
        PLANES[::-1],
        {"imagej": True, "metadata": {"axes": "CYX", "LUTs": list(RAMPS[::-1])}},
    ),
    "ome": (PLANES, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
    "grey samples": (PIXELS, {"photometric": "minisblack", "planarconfig": "contig"}),
    "16 bits": (DEEP * 257, {"compression": "lzw"}),
    "planar 16 bits": (DEEP.transpose(2, 0, 1) * 256, {"photometric": "rgb", "planarconfig": 2}),
    "14 bits": (DEEP * 64, {}),
    "12 bits": (DEEP * 16, {"byteorder": ">"}),
    "10 bits": (DEEP * 4, {}),
    "8 bits in 16": (DEEP, {}),
    "floats to 1": (PIXELS / np.float32(255), {"photometric": "rgb"}),
    "floats to 255": (PIXELS.astype(float), {"photometric": "rgb"}),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_scientific_tiffs(tmp_path, kind):
    tifffile.imwrite(tmp_path / "a.tif", TIFFS[kind][0], **TIFFS[kind][1])
    assert (read_image(tmp_path / "a.tif") == PIXELS).all()


def test_a_deep_png(tmp_path):
    cv2.imwrite(tmp_path / "a.png", DEEP[..., ::-1] * 16)
    assert (read_image(tmp_path / "a.png") == PIXELS).all()


@pytest.mark.parametrize(("axes", "count"), [("ZYX", 3), ("CYX", 5), ("TYX", 2)])
def test_a_stack_is_refused(tmp_path, axes, count):
    stack = PLANES[[0] * count]
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": axes})
    with pytest.raises(InputError, match=f"has {count} pages"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_shown_as_opencv_shows_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=exif)
    for name, pixels in (("a.tif", PIXELS), ("deep.tif", DEEP * 257)):
        tifffile.imwrite(tmp_path / name, pixels, extratags=[(0x0112, "H", 1, orientation, True)])
    expected = cv2.imread(tmp_path / "a.png")[..., ::-1]
    for name in ("a.png", "a.tif", "deep.tif"):
        assert np.array_equal(read_image(tmp_path / name), expected), name


def test_one_scale_serves_a_whole_dataset_and_is_told(tmp_path):
    for factor, is_told in ((256, False), (16, True)):
        (folder := tmp_path / str(factor)).mkdir()
        for name, value in (("bright", 240), ("dim", 40)):
            tifffile.imwrite(folder / f"{name}.tif", np.full((8, 8, 3), value * factor, np.uint16))
        dataset = packed(folder, tmp_path)
        assert {*np.unique(dataset.tiles(dataset.manifest.shards[0]))} == {40, 240}
        assert ("span 12 bits" in str(dataset.manifest.about.warnings)) == is_told
        assert "2 of its 2 images are blank" in str(dataset.manifest.about.warnings)


def test_dark_images_are_counted(tmp_path):
    write_tile(tmp_path / "data/usual.png")
    assert not packed(tmp_path / "data", tmp_path).manifest.about.warnings
    Image.fromarray(PIXELS // 16).save(tmp_path / "data/dark.png")
    (warning,) = packed(tmp_path / "data", tmp_path).manifest.about.warnings
    assert "1 of its 2 images are nearly black" in warning


@pytest.mark.parametrize(
    ("side", "in_8_bits"), [(17, np.remainder), (30, np.remainder), (17, np.minimum)]
)
def test_nuclei_that_share_a_byte_are_told_apart(tmp_path, side, in_8_bits):
    y, x = np.mgrid[: 20 * side, : 20 * side]
    labels = (y // 20 * side + x // 20 + 1) * ((y % 20 - 10) ** 2 + (x % 20 - 10) ** 2 < 15)
    saved = in_8_bits(labels, 256 if in_8_bits is np.remainder else 255)
    Image.fromarray(saved.astype(np.uint8)).save(tmp_path / "a.png")
    found = read_labels(tmp_path / "a.png", labels.shape, [], warnings := [])
    assert "distant nuclei share a label" in warnings[0]
    assert found.max() >= len(np.unique(labels[saved > 0])) - 4 * (in_8_bits is np.minimum)


@pytest.mark.parametrize(
    "options",
    [
        {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"},
        {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.5}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.5}, "tile": (16, 16)},
    ],
)
def test_a_converted_slides_scale(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    with open_slide(tmp_path / "a.tif", "a") as slide:
        assert slide.stated_mpp() == pytest.approx(0.5)


@pytest.mark.parametrize("shrink", [4, 15])
def test_real_fat_is_tissue_and_real_glass_is_not(real_data, shrink):
    def mosaic(name):
        files = sorted((real_data / "Kather_texture_2016_image_tiles_5000" / name).iterdir())[-64:]
        tiles = np.stack([read_image(file) for file in files]).reshape(8, 8, 150, 150, 3)
        return tiles.swapaxes(1, 2).reshape(1200, 1200, 3)

    slide = np.hstack([mosaic(name) for name in ("01_TUMOR", "07_ADIPOSE", "08_EMPTY")])
    mask = tissue_mask(np.asarray(Image.fromarray(slide).reduce(shrink)), 0.495 * shrink)
    tumour, fat, glass = (part.mean() for part in np.hsplit(mask, 3))
    assert min(tumour, fat) > 0.8 > 0.1 > glass

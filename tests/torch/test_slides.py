import io
import tarfile

import numpy as np
import openslide
import pytest
from PIL import Image

from histopick import InputError
from histopick.datasets.decoding import Decoder
from histopick.datasets.layouts import read_dataset
from histopick.datasets.packed import open_tiles
from histopick.datasets.slide import Slide, companions, find_slides, open_slide
from histopick.schemas.datasets import TileSettings
from histopick.slides.places import places_from_csv
from histopick.slides.tiling import tile_slide
from tools.fixtures.miniatures import save_image, tissue_on_glass, write_class_folders, write_slide
from tools.fixtures.tasks import FolderUploads, read_tile


def tiled(path, folder, **settings):
    with open_slide(path, path.name) as slide:
        result = tile_slide(slide, TileSettings(**settings), FolderUploads(folder).put)
    tiles = [tile for s in result.shards for tile in open_tiles(folder / s.digest, s)[:]]
    return places_from_csv((folder / result.coordinates).read_bytes()), tiles, result


def assert_from(pixels, places, tiles):
    for (x, y, side, *_), tile in zip(places, tiles, strict=True):
        expected = Image.fromarray(pixels[y : y + side, x : x + side]).resize((224, 224), Image.BOX)
        assert np.abs(tile - np.asarray(expected, float)).mean() < 4.5


def test_every_tissue_tile_is_cut_from_where_its_coordinates_say(tmp_path):
    path = write_slide(tmp_path / "a.tif", pixels := tissue_on_glass())
    places, tiles, result = tiled(path, tmp_path, mpp=[0.5, 1, 0.25], per_slide=None, shard_tiles=7)
    grids = {
        (x, y, side)
        for side in (224, 448)
        for x in range(0, 896, side)
        for y in range(0, 896, side)
    }
    assert sorted(place[:3] for place in places) == sorted(grids)
    assert [shard.count for shard in result.shards] == [7, 7, 6]
    assert result.notes == ["a.tif was scanned at 0.5 µm/px, too coarse for 0.25."]
    assert_from(pixels, places, tiles)


def test_the_draw_is_seeded_for_each_magnification(tmp_path):
    path = write_slide(tmp_path / "a.tif", tissue_on_glass())

    def drawn(mpp, seed):
        return {
            p for p in tiled(path, tmp_path, mpp=mpp, per_slide=3, seed=seed)[0] if p.mpp == 0.5
        }

    assert len(drawn([0.5], 0)) == 3
    assert drawn([0.5], 0) == drawn([0.5, 1], 0) != drawn([0.5], 1)


@pytest.mark.parametrize(("part", "count"), [(np.s_[:, 896:], 0), (np.s_[:, :896], 16)])
def test_a_slide_of_only_glass_or_only_tissue_is_not_split(tmp_path, part, count):
    pixels = tissue_on_glass()[part] + np.random.default_rng(0).integers(0, 5, 3, np.uint8)
    assert len(tiled(write_slide(tmp_path / "a.tif", pixels), tmp_path, mpp=[0.5])[0]) == count


def test_a_plain_tiff_needs_the_override(tmp_path):
    path = save_image(tmp_path / "plain.tif", pixels := tissue_on_glass())
    with pytest.raises(InputError, match=r"plain.tif states no µm/px.*--slide-mpp"):
        tiled(path, tmp_path, mpp=[1])
    places, tiles, _ = tiled(path, tmp_path, mpp=[1], slide_mpp=0.5)
    assert len(places) == 4
    assert_from(pixels, places, tiles)


@pytest.mark.parametrize(
    ("mpp", "power"), [("2.5", None), ("0.05", None), ("2", "40"), ("nan", "20")]
)
def test_a_scale_that_is_ten_times_off_is_not_believed(tmp_path, mpp, power):
    class File:
        properties = {"openslide.mpp-x": mpp} | (
            {"openslide.objective-power": power} if power else {}
        )

    with pytest.raises(InputError, match=r"x\.svs states .*--slide-mpp"):
        Slide("x.svs", File(), tmp_path / "x.svs").stated_mpp()


def test_a_real_slide(real_data, tmp_path):
    path = real_data / "slides/CMU-1-Small-Region.svs"
    places, tiles, _ = tiled(path, tmp_path, mpp=[0.5, 1])
    assert {place.side for place in places} == {224, 449}
    assert max(tile.mean() for tile in tiles) < 215, "glass is about 243"
    with openslide.OpenSlide(path) as slide:
        pixels = np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))
    assert_from(
        pixels,
        *zip(
            *(pair for pair in zip(places, tiles, strict=True) if pair[0].mpp == 0.5), strict=True
        ),
    )

    (tmp_path / "cut.svs").write_bytes(path.read_bytes()[:500_000])
    with pytest.raises(InputError, match=r"cut\.svs is corrupt"):
        tiled(tmp_path / "cut.svs", tmp_path, mpp=[0.5])


def test_slides_are_found_with_their_companions(tmp_path):
    for name in ("a/1.SVS", "b/1.svs", "b/._1.svs", "c.mrxs", "c/Data0.dat", "d/0.dcm", "d/1.dcm"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = find_slides([tmp_path, tmp_path / "c.mrxs"])
    assert {name: [c.name for c in companions(path)] for name, path in found.items()} == {
        "a/1.SVS": [],
        "b/1.svs": [],
        "c.mrxs": ["Data0.dat"],
        "d/0.dcm": ["1.dcm"],
    }


def test_webdataset_shards_give_their_images_and_labels(tmp_path):
    files = sorted(write_class_folders(tmp_path / "tiles", {"a": 2, "b": 2}).rglob("*.png"))
    (folder := tmp_path / "shards").mkdir()
    for number, file in enumerate(files):
        with tarfile.open(folder / f"{number % 2}.tar", "a") as tar:
            tar.add(file, f"x/{number}.tile.png")
            (label := tarfile.TarInfo(f"x/{number}.cls")).size = 2
            tar.addfile(label, io.BytesIO(f"{file.parent.name}\n".encode()))
    sample = read_dataset(folder).sample(None)
    items = sorted(sample.items, key=lambda item: item.part)
    assert [item.label for item in items] == list("aabb")
    for file, decoded in zip(files, Decoder(sample, False)(items), strict=True):
        assert np.array_equal(decoded.images[0], read_tile(file))
    assert read_dataset(folder / "0.tar", labelled=False).kind == "tiles"

    (folder / "1.tar").write_bytes((folder / "1.tar").read_bytes()[:2000])
    with pytest.raises(InputError, match=r"1\.tar is not a whole"):
        read_dataset(folder).sample(None)


def test_green_and_blue_pen_marks_are_no_tissue(tmp_path):
    pixels = tissue_on_glass()
    pixels[:448, 896:], pixels[448:, 896:] = (40, 140, 90), (30, 130, 200)
    assert len(tiled(write_slide(tmp_path / "a.tif", pixels), tmp_path, mpp=[0.5])[0]) == 16

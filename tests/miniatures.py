"""Small checkpoints and datasets in their real layouts."""

import argparse
import functools
import json

import numpy as np
import tifffile
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from histopick import miso

WIDTH = 64
SMALL_SAMPLES = {"repeats": 2, "lidar": {"tiles": 8, "views": 3}}
IMAGES = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))


def saved(folder, content, name="checkpoint.pth"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (save_file if name.endswith(".safetensors") else torch.save)(content, folder / name)
    return folder / name


def assert_same(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def timm_vit(seed=0, **changes):
    """Every parameter is random, so that a tensor in the wrong place shows in the output."""
    torch.manual_seed(seed)
    shape = {"patch_size": 32, "embed_dim": WIDTH, "depth": 2, "num_heads": 1, "num_classes": 0}
    return shaken(VisionTransformer(**shape | changes))


def shaken(model):
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def dino_head():
    return nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, 16))


def prefixed(prefix, module):
    return {prefix + key: tensor for key, tensor in module.state_dict().items()}


def dino_checkpoint(epoch, seed=None, **changes):
    seed = epoch if seed is None else seed
    student, teacher = timm_vit(seed, **changes), timm_vit(seed + 1000, **changes)
    return {
        "student": prefixed("module.backbone.", student)
        | prefixed("module.head.mlp.", dino_head()),
        "teacher": prefixed("backbone.", teacher) | prefixed("head.mlp.", dino_head()),
        "optimizer": {"state": {}, "param_groups": [{"lr": np.float64(1e-3)}]},
        "epoch": epoch,
        "args": argparse.Namespace(arch="vit_micro"),
    }


def write_dino_run(folder, epochs, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    for epoch in epochs:
        torch.save(dino_checkpoint(epoch, **changes), folder / f"checkpoint{epoch - 1:04}.pth")
    return folder


def write_tile(path, tint=(128, 128, 128), seed=0, size=(32, 32)):
    random = np.random.default_rng(seed)
    pixels = random.normal(np.add(tint, random.normal(0, 25, 3)), 30, (*size, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def write_class_folders(
    folder, counts=None, seed=0, suffix=".png", size=(32, 32), patient="patient"
):
    """Classes differ in tint, and overlap a little. Names hold one of five patients."""
    counts = counts or {"stroma": 15, "tumour": 15, "fat": 15}
    for number, (label, count) in enumerate(counts.items()):
        tint = np.roll([160, 110, 110], number)
        for i in range(count):
            path = folder / label / f"{patient}{i % 5}_{i}{suffix}"
            write_tile(path, tint, [seed, number, i], size)
    return folder


def nuclei_image(seed, size=(96, 96), count=8):
    """Dark discs on pink. Gives the image, its labels, and each disc's outline as (x, y)."""
    random = np.random.default_rng(seed)
    labels, outlines = np.zeros(size, np.int32), []
    rows, columns = np.indices(size)
    turn = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    for label in range(1, count + 1):
        (y, x), radius = random.uniform(0, size), random.uniform(6, 9)
        labels[(np.hypot(rows - y, columns - x) < radius) & (labels == 0)] = label
        outlines.append(np.column_stack([x + radius * np.cos(turn), y + radius * np.sin(turn)]))
    colours = np.where(labels[..., None] > 0, [70, 40, 120], [230, 170, 200])
    return random.normal(colours, 8).clip(0, 255).astype(np.uint8), labels, outlines


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_aperio(path, outlines):
    vertices = ("".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points) for points in outlines)
    regions = "".join(f"<Region><Vertices>{text}</Vertices></Region>" for text in vertices)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"<Annotations><Annotation><Regions>{regions}</Regions></Annotation></Annotations>"
    )
    return path


def write_monuseg(folder, size=(96, 96)):
    train, test = folder / "MoNuSeg 2018 Training Data", folder / "MoNuSegTestData"
    places = [(train / "Tissue Images", train / "Annotations")] * 3 + [(test, test)] * 2
    for number, (images, annotations) in enumerate(places):
        image, _, outlines = nuclei_image(number, size)
        save_image(images / f"TCGA-{number}.tif", image)
        write_aperio(annotations / f"TCGA-{number}.xml", outlines)
    return folder


def write_images_and_masks(folder, sizes=((96, 96),) * 5):
    for number, size in enumerate(sizes):
        image, labels, _ = nuclei_image(number, size)
        save_image(folder / "images" / f"{number}.png", image)
        save_image(folder / "masks" / f"{number}.png", (labels * 300).astype(np.uint16))
    return folder


def write_pannuke(folder, nesting="Fold {n}/{what}/fold{n}", first=1, tiles=2):
    for n in range(first, first + 3):
        images, labels, _ = zip(
            *(nuclei_image([n, i], (256, 256), 30) for i in range(tiles)), strict=True
        )
        labels = np.array(labels)
        channels = [labels * (labels % 5 == kind) for kind in range(5)] + [labels == 0]
        for what, array in (("images", images), ("masks", np.stack(channels, axis=-1))):
            (place := folder / nesting.format(n=n, what=what)).mkdir(parents=True, exist_ok=True)
            np.save(place / f"{what}.npy", np.array(array, np.float64))
    return folder


def write_bach(folder, size=(230, 460)):
    photos = folder / "ICIAR2018_BACH_Challenge" / "Photos"
    counts = dict.fromkeys(["Benign", "InSitu", "Invasive", "Normal"], 4)
    write_class_folders(photos, counts, suffix=".tif", size=size)
    (photos / "microscopy_ground_truth.csv").write_text("b001.tif,Benign\n")
    (photos / "Benign" / "Thumbs.db").write_text("")
    (photos.parent / "WSI").mkdir()
    return folder


def write_mhist(folder):
    rows = [
        "Image Name,Majority Vote Label,Number of Annotators who Selected SSA (Out of 7),Partition"
    ]
    for i in range(20):
        write_tile(folder / "images" / f"MHIST_{i}.png", np.roll([160, 110, 110], i % 2), i)
        rows.append(
            f"MHIST_{i}.png,{['HP', 'SSA'][i % 2]},{i % 2 * 7},{'train' if i < 14 else 'test'}"
        )
    (folder / "annotations.csv").write_text("\n".join(rows))
    return folder


def write_slide(path, pixels, mpp=0.5, levels=2):
    """A tiled, pyramidal TIFF that OpenSlide reads."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for level in range(levels):
            scale = {"resolution": (1e4 / mpp / 2**level,) * 2, "resolutionunit": 3} if mpp else {}
            image = np.asarray(Image.fromarray(pixels).reduce(2**level))
            tiff.write(
                image, tile=(256, 256), subfiletype=int(level > 0), photometric="rgb", **scale
            )
    return path


def tissue_on_glass(seed=0, size=(896, 1344), tint=(190, 110, 170)):
    """The left two thirds are tissue."""
    noise = np.random.default_rng(seed).normal(0, 12, (size[0] // 8, size[1] // 8, 3))
    pixels = (noise + tint).clip(0, 255).astype(np.uint8).repeat(8, axis=0).repeat(8, axis=1)
    pixels[:, size[1] * 2 // 3 :] = 243
    return pixels


TINY_TRAINING = {
    "model": "vit_tiny",
    "epochs": 3,
    "save_every": 1,
    "batch": 8,
    "prototypes": 32,
    "hidden": 16,
    "bottleneck": 8,
    "learning_rate": 0.01,
    "warm_up_epochs": 1,
    "loaders": 0,
    "crops": {"global_size": 32, "local_size": 16, "local_count": 2},
}


def write_toml(path, **tables):
    def lines(table, prefix):
        for key, value in table.items():
            if isinstance(value, dict):
                yield from lines(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key} = {json.dumps(value)}\n"

    path.write_text("".join(lines(tables, "")))
    return path


def box(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def write_geojson(path, regions):
    """As QuPath exports (class, rings) annotations."""
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": rings},
            "properties": {"objectType": "annotation", "classification": label and {"name": label}},
        }
        for label, rings in regions
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


TINY_MISO = {"shapes": 2, "sides": [160, 200], "width": 1 / 64, "epochs": 1}


@functools.cache
def report_card():
    return miso.run("EVP", profile="quick", config=TINY_MISO | {"epochs": 0})


@functools.cache
def trained_vit(heads, steps=60):
    """It is 64 wide, takes 32 pixels, and has begun to learn scikit-learn's digits."""
    torch.manual_seed(heads)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    images = nn.functional.interpolate(pixels.float().view(-1, 1, 8, 8) / 8 - 1, 32)
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH, "depth": 2, "num_heads": heads}
    model, head = VisionTransformer(**shape, num_classes=0), nn.Linear(WIDTH, 10)
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], 1e-3)
    for batch in torch.randint(len(digits), (steps, 32)):
        optimizer.zero_grad()
        logits = head(model(images[batch].expand(-1, 3, -1, -1)))
        nn.functional.cross_entropy(logits, digits[batch]).backward()
        optimizer.step()
    return model.eval()

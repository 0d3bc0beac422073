"""Patients and slides, found in tiles' names."""

import hashlib
import random
import uuid

import pytest

from histopick.datasets.groups import groups_in_names

LABELS = ("tumor", "normal")
# Of slide s (or patient s, with the slide t), tile i at (x, y), and class c.
WITH_GROUPS = {
    "Kather 2016": "{c}/{h:.4}_CRC-Prim-HE-{s:02}_{t:03}.tif_Row_{y}_Col_{x}.tif",
    "TCGA": "{c}/TCGA-A{s}-00{s:02}-01Z-00-DX{t}.{t}7f3c2e1_{x}_{y}.png",
    "Kather's MSI": "{c}/blk-{H}-TCGA-AZ-46{s:02}-01Z-00-DX{t}.png",
    "CPTAC": "{c}/C3L-{s:05}-2{t}_{i}.jpg",
    "BreakHis": "{c}/SOB_B_A-14-225{s:02}{T}-40-{i:03}.png",
    "Camelyon17": "patches/patient_{s:03}_node_{t}/patch_patient_{s:03}_node_{t}_x_{x}_y_{y}.png",
    "Camelyon16": "{c}/{c}_{s:03}_{i}.png",
    "Camelyon16 with places": "{c}/{c}_{s:03}_{x}_{y}.png",
    "IDC": "{c}/{n}_idx5_x{x}_y{y}_class{t}.png",
    "QuPath": "{c}/S21-{n} [d=2.0,x={x},y={y},w=512,h=512].png",
    "histolab": "{c}/HE{n}/tile_{i}_level0_{x}-{y}-{X}-{Y}.png",
    "KatherLab": "{c}/H{n}_({x},{y}).jpg",
    "DSMIL": "{c}/B{n}/{row}_{i}.jpeg",
    "DeepZoom": "{c}/lung-{n}_{row}_{i}.jpeg",
    "PyHIST": "{c}/S18-{n}_{i:04}.png",
    "Slideflow": "{c}/EB{n}-{i}.jpg",
    "SICAPv2": "{c}/16B000{n}_Block_Region_{t}_{row}_{i}_xini_{x}_yini_{y}.jpg",
    "deep-histopath": "{c}/TUPAC-TR-{s:03}-tile-r{row}-c{i}-x{x}-y{y}-w1024-h1024.png",
    "Arvaniti": "{c}/ZT76_39_A_{s}_{s}_patch_{i}_class_{t}.jpg",
    "an accession number like a date": "{c}/B2020011{s}_{x}_{y}.png",
    "a date": "{c}/2021030{s}_{x}_{y}.png",
    "a year and a number": "{c}/H{year}_{n}_{x}_{y}.png",
    "BRACS": "{c}/BRACS_{n}_{T}_{i}.png",
    "TCGA with underscores": "{c}/TCGA_A2_A0C{s}_01Z_DX{t}_{x}_{y}.png",
    "a case and its slides": "{c}/case{s}_slide{t}_{x}_{y}.png",
    "words after the place": "{c}/B{s}_{x}_{y}_{c}_20x.png",
    "a level": "{c}/B{n}_{t}_{x}_{y}.png",
    "the class after an index": "{c}/B{s}_{i}_{c}.png",
    "a place with an x": "{c}/B{s}_{x}x{y}.png",
    "a box": "{c}/B{s}_{x}_{y}_256_256.png",
    "two underscores": "{c}/B{s}__{x}__{y}.png",
    "CLAM": "{c}/{i}_B02{s}_x_{x}_y_{y}_a_0.{u}.png",
    "Camelyon16's test slides": "{c}/test_{s:03}_{x}_{y}.png",
    "inForm": "{c}/B{s}_Scan1_[{x},{y}]_composite_image.tif",
    "WSSS4LUAD": "{c}/100{n}-{x}-{y}-[1, 1, 0, {k}].png",
    "UniToPatho": "{c}/5{s}-B2-TAHG.ndpi_ROI__reg00{t}_crop_sk{u:05}_({x},{y},1812,1812).png",
    "three digits and an index": "{c}/10{s}_{i}.png",
    "a slide and an index": "{c}/slide_{s}_{i}.png",
    "a lettered slide": "{c}/slide{S}_x{x}_y{y}.png",
    "the class in between": "{c}/wsi{s}_{c}_{i}.png",
    "a number and an index": "{c}/{n}_{i}.png",
    "an index first": "{c}/{u:05}_case{s}.png",
}
WITHOUT = {
    "NCT-CRC": "{c}/{C}-{H}.tif",
    "CRC-VAL": "{c}/{C}-TCGA-{H}.tif",
    "MHIST": "images/MHIST_{h:.5}.png",
    "LC25000": "{c}/lung{c}{u}.jpeg",
    "PatchCamelyon on Kaggle": "{c}/{h}.tif",
    "BACH": "{c}/{c:.1}{u:03}.tif",
    "the class": "{c}/{c}_{u}.png",
    "a short class": "{c}/{C}-{u:04}.png",
    "the split and the class": "{split}/{c}/{split}_{c}_{u}.png",
    "the class's number": "{c}/{k}_{u}.png",
    "the class and a place": "{c}/{c}_{x}_{y}.png",
    "the class and a marked place": "{c}/{c}_x{x}_y{y}.png",
    "subclasses": "{c}/{c}{kind}/{c}{kind}_{u}.png",
    "numbers": "{c}/{u:05}.png",
    "numbers in each class": "{c}/{j}.png",
    "an image of each class": "{c}/image_{j}.png",
    "a sample of each class": "{c}/sample_{j}.png",
    "an image": "{c}/img_{u}.png",
    "a grid": "{c}/tile_{row}_{u}.png",
    "a bare grid": "{c}/{row}_{u}.png",
    "a camera": "{c}/IMG_202403{s:02}_{u:06}.jpg",
    "Windows": "{c}/{c} ({u}).png",
    "a bare box": "{c}/{x}_{y}_256_256.png",
    "a size": "{c}/{c}_{u}_224x224.png",
    "organs": "{c}/{organ}_{u}.png",
    "organs' folders": "{c}/{organ}/{u}.png",
    "stains": "{c}/CD{s}_{u}.png",
    "grades": "{c}/G{t}/{c}_g{t}_{u}.png",
    "UUIDs": "{c}/{uuid}.png",
    "magnifications": "{c}/{m}X/{c}_{m}X_{u}.png",
    "batches": "{c}/batch_{s}/{u}.png",
    "Parquet": "data/train-0000{t}-of-00003.parquet#{u}",
    "WebDataset": "shard-00000{s}.tar/{u:06}.png",
}


def names(scheme):
    """Each tile's path, class and true group."""
    draw = random.Random(0)
    for u in range(240):
        s, k, i = u % 8 + 1, u // 8 % 2, u // 16
        x, y = 256 * draw.randrange(1, 90), 256 * draw.randrange(1, 90)
        h = hashlib.sha1(bytes(u)).hexdigest()
        values = {
            "s": s,
            "S": "ABCDEFGHI"[s],
            "n": 8000 + 137 * s + s * s,
            "t": i % 2 + 1,
            "k": k,
            "h": h,
        }
        values |= {"H": "".join(draw.choices("ACDEFGHIKL", k=8)), "T": ["AB", "CD"][i % 2]}
        values |= {"c": LABELS[k], "C": LABELS[k][:3].upper(), "i": i, "u": u, "row": u % 7}
        values |= {
            "j": 8 * i + s,
            "year": 19 + s % 2,
            "organ": ["colon", "lung", "skin", "liver"][s % 4],
        }
        values |= {"x": x, "y": y, "X": x + 512, "Y": y + 512, "m": [40, 100, 200][i % 3]}
        values |= {"split": ["train", "test"][i % 2], "kind": ["ductal", "lobular"][i % 2]}
        path = scheme.format(uuid=uuid.UUID(h[:32]), **values)
        yield path, LABELS[k], (s, k) if scheme.startswith("{c}/{c}_{s") else s


@pytest.mark.parametrize("scheme", WITH_GROUPS)
def test_the_groups_are_the_true_ones(scheme):
    paths, labels, truth = zip(*names(WITH_GROUPS[scheme]), strict=True)
    found = groups_in_names(paths, labels)
    assert found, paths[0]
    assert len({*zip(found, truth, strict=True)}) == len({*found}) == len({*truth}), found[:3]


@pytest.mark.parametrize("scheme", WITHOUT)
def test_no_group_is_invented(scheme):
    paths, labels, _ = zip(*names(WITHOUT[scheme]), strict=True)
    assert groups_in_names(paths, labels) is None


def test_kathers_real_tiles_are_of_eight_slides_and_crcs_of_none(real_data):
    def found_in(folder):
        files = sorted((real_data / folder).glob("*/*.*"))
        paths = [f"{file.parent.name}/{file.name}" for file in files]
        return groups_in_names(paths, [file.parent.name for file in files])

    slides = {*found_in("Kather_texture_2016_image_tiles_5000")}
    assert slides == {f"crc-prim-he-0{number}" for number in range(1, 9)}
    assert found_in("CRC-VAL-HE-7K") is None

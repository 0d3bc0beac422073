import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss, roc_auc_score
from sklearn.preprocessing import StandardScaler

from histopick import InputError
from histopick.datasets.slide import open_slide
from histopick.datasets.splits import partition, slide_splits
from histopick.methods.logistic import logistic_probe
from histopick.methods.slide import slide_probe
from histopick.schemas.datasets import Index, TileSettings
from histopick.schemas.settings import LogisticSettings, SlideSettings
from histopick.scores.classification import mean_auc, weighted_f1
from histopick.scores.scorer import resamples
from histopick.slides.labelled import read_slide_set
from histopick.slides.regions import read_regions
from histopick.slides.tiling import survey
from tools.fixtures.miniatures import box, tissue_on_glass, write_geojson, write_slide


def index_with(labels, **columns):
    return Index(
        paths=[f"{i}.svs" for i in range(len(labels))], labels=[*map(str, labels)], **columns
    )


@pytest.mark.parametrize("classes", [2, 5])
def test_the_subtype_score_equals_scikit_learns(classes):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=600)
    features = (random.normal(size=(600, 20)) + np.eye(classes, 20)[labels]) @ random.normal(
        size=(20, 20)
    )
    outcome = logistic_probe(features.astype(np.float32), index_with(labels), LogisticSettings(), 0)

    parts = partition(index_with(labels), 0, 0.2, 0.2)
    features = StandardScaler().fit(features[parts.train]).transform(features)
    models = [
        LogisticRegression(C=10.0**power, tol=1e-9, max_iter=10_000).fit(
            features[parts.train], labels[parts.train]
        )
        for power in range(-6, 7)
    ]
    best = min(
        models,
        key=lambda m: log_loss(
            labels[parts.validation], m.predict_proba(features[parts.validation])
        ),
    )
    expected = best.predict_proba(features[parts.test])
    assert outcome.details["strength"] == pytest.approx(1 / best.C)
    np.testing.assert_allclose(outcome.samples["probabilities"], expected, atol=2e-3)
    auc = roc_auc_score(
        labels[parts.test], expected[:, 1] if classes == 2 else expected, multi_class="ovr"
    )
    assert outcome.scores["auc"] == pytest.approx(auc, abs=5e-4)


def test_resampled_scores_equal_scikit_learns_on_the_repeated_samples():
    random = np.random.default_rng(0)
    labels, decided = random.integers(3, size=(2, 60))
    probabilities = random.multinomial(8, [1 / 3] * 3, 60) / 8  # with ties
    values = {"labels": labels, "decided": decided, "probabilities": probabilities}
    for counts in list(resamples(np.arange(60), None, 0))[:10]:
        taken = np.repeat(np.arange(60), counts)
        assert weighted_f1(values)(counts) == pytest.approx(
            f1_score(labels[taken], decided[taken], average="weighted")
        )
        assert mean_auc(values)(counts) == pytest.approx(
            roc_auc_score(labels[taken], probabilities[taken], multi_class="ovr")
        )


def test_groups_are_resampled_whole_and_a_lone_group_still_varies():
    counts = np.array(list(resamples(np.arange(40), [str(i // 2) for i in range(40)], 0)))
    assert (counts[:, ::2] == counts[:, 1::2]).all()
    assert counts.std(axis=0).min() > 0.5
    assert np.std(list(resamples(np.arange(40), ["one"] * 40, 0)), axis=0).min() > 0.5


def test_the_slide_task_finds_the_rare_tiles_and_nothing_in_shuffled_labels():
    random = np.random.default_rng(0)
    labels, bags = np.arange(80) % 2, random.normal(size=(80, 40, 8)).astype(np.float16)
    bags[labels == 1, :2, :3] += 4
    settings = SlideSettings(
        weight_decays=[1e-3], splits=3, epochs=12, hidden=16, learning_rate=3e-3
    )
    outcome, attention = slide_probe(list(bags), index_with(labels), settings, 0)
    samples = outcome.samples
    assert len(samples["items"]) == 3 * 20
    assert outcome.scores["auc"] == pytest.approx(
        roc_auc_score(samples["labels"], samples["probabilities"][:, 1])
    )
    assert outcome.scores["auc"] > 0.95
    assert [{*weights.argsort()[-2:]} for item, weights in attention.items() if labels[item]] == [
        {0, 1}
    ] * 2
    shuffled, _ = slide_probe(list(bags), index_with(random.permutation(labels)), settings, 0)
    assert shuffled.scores["auc"] == pytest.approx(0.5, abs=0.2)


def test_slide_splits_keep_patients_apart_and_need_every_class():
    patients = np.arange(40) // 2
    splits = slide_splits(
        index_with(patients % 2, groups=[*map(str, patients)]), SlideSettings(), 0
    )
    assert len({tuple(parts.test) for parts in splits}) == 10
    assert not any(
        {*patients[parts.test]} & {*patients[[*parts.train, *parts.validation]]} for parts in splits
    )
    with pytest.raises(InputError, match="split 1 would test no True slide"):
        slide_splits(index_with(patients == 0, groups=[*map(str, patients)]), SlideSettings(), 0)


def labels_of_tiles(folder, outlines):
    with open_slide(write_slide(folder / "a.tif", tissue_on_glass()), "a") as slide:
        places = survey(
            slide, TileSettings(mpp=[1], per_slide=None), read_regions(outlines)[0]
        ).places
    return {(place.x, place.y): place.label for place in places}


def test_tiles_take_the_majority_class_of_qupath_regions(tmp_path):
    regions = [
        ("solid", [box(0, 0, 600, 448)]),
        ("acinar", [box(600, 0, 1344, 448)]),
        ("lepidic", [box(0, 448, 896, 896), box(460, 460, 890, 890)]),
        (None, [box(0, 0, 896, 896)]),
        ("a wide region", [box(-500, -500, 900, 440)]),
        ("Ignore*", [box(450, 450, 896, 896)]),
    ]
    outlines = write_geojson(tmp_path / "a.geojson", regions)
    assert labels_of_tiles(tmp_path, outlines) == {
        (0, 0): "solid",
        (448, 0): "acinar",
        (0, 448): "lepidic",
    }
    assert read_regions(outlines)[1] == 1


def test_aperio_regions_with_an_ellipse_and_a_negative_one(tmp_path):
    def region(points, attributes=""):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"

    regions = [
        region(box(0, 0, 400, 400), 'NegativeROA="1"'),
        region(box(0, 0, 896, 448), 'Text="acinar"'),
        region([(0, 448), (448, 896)], 'Type="2" Text="=papillary"'),
    ]
    (file := tmp_path / "a.xml").write_text(
        f'<Annotations><Annotation Name="solid">{"".join(regions)}</Annotation></Annotations>'
    )
    assert labels_of_tiles(tmp_path, file) == {(448, 0): "acinar", (0, 448): "=papillary"}


@pytest.mark.parametrize(
    "document",
    ["{", "[1]", '{"features": [{"geometry": null}]}', "[]", [("a", [[[0, 0], [1, "x"], [2, 2]]])]],
)
def test_broken_outlines_are_named(tmp_path, document):
    file = tmp_path / "a.geojson"
    file.write_text(document) if isinstance(document, str) else write_geojson(file, document)
    with pytest.raises(InputError, match=r"a\.geojson"):
        read_regions(file)


@pytest.fixture
def table(tmp_path):
    for name in ("slides/A.svs", "slides/b.svs", "slides/more/c.ndpi"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def table(text):
        (tmp_path / "labels.csv").write_text(text)
        return read_slide_set(tmp_path / "labels.csv", None, needs_classes=True)

    return table


def test_a_slide_table_as_people_type_it(table, tmp_path):
    found = table(
        "EGFR\n\nSlide ID;EGFR;bcr_patient_barcode\n"
        "a;Mutant;P1\nB.SVS;wild ;p1\nslides\\A.svs;MUTANT;P1\n"
    )
    assert [
        (name, s.path.name, s.item.label, s.item.group) for name, s in found.slides.items()
    ] == [
        ("slides/A.svs", "A.svs", "MUTANT", "p1"),
        ("slides/b.svs", "b.svs", "wild", "p1"),
    ]
    assert "does not list slides/more/c.ndpi" in found.notes[1]
    assert read_slide_set(tmp_path, None, needs_classes=True) == found


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,x\nd,y\ne,y", "no slide file for d, e"),
        ("a,x\nA.svs,y", "line 3: A.svs is listed above with another label"),
        ("a,x\nb,", "line 3 has no label"),
    ],
)
def test_a_bad_slide_table_is_refused(table, rows, message):
    with pytest.raises(InputError, match=message):
        table(f"slide,label\n{rows}")


@pytest.mark.parametrize(("column", "length"), [("slide", 23), ("slide", 60), ("case_id", 12)])
def test_tcga_slides_are_found_by_barcode_or_by_patient(tmp_path, column, length):
    names = [f"TCGA-ZZ-000{n // 2}-01Z-00-DX{n % 2 + 1}.{n:08}-AAAA-4BBB" for n in range(4)]
    for name in names:
        (tmp_path / f"{name}.svs").touch()
    rows = {name[:length]: "ab"[n // 2] for n, name in enumerate(names)}
    (file := tmp_path / "t.csv").write_text(
        f"{column},label\n" + "\n".join(map(",".join, rows.items()))
    )
    found = read_slide_set(file, None).slides
    assert {name: own.item.label for name, own in found.items()} == {
        f"{name}.svs": label for name, label in zip(names, "aabb", strict=True)
    }
    file.write_text(f"slide,label\n{names[3].replace('ZZ', 'Z7')},a")
    with pytest.raises(InputError, match=f"nearest name is {names[3]}"):
        read_slide_set(file, None)

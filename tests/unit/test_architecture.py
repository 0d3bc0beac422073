import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text()


def source_of(name):
    [file] = [
        ROOT / top / name
        for top in ("shared/histopick", "shared", "services")
        if (ROOT / top / name).is_file()
    ]
    return file.read_text()


def test_the_path_to_a_score_is_short_and_its_functions_exist():
    steps = re.findall(r"^\| \d+ \| `(\w+)` \| `(\S+)` \|", PAGE, re.M)
    assert 0 < len(steps) <= 15
    assert [step for step in steps if f"def {step[0]}(" not in source_of(step[1])] == []


def test_every_file_that_the_page_names_exists():
    names = {name for name in re.findall(r"`([\w/]+/\w+\.py)`", PAGE) if "NAME" not in name}
    assert len([*map(source_of, names)]) > 15

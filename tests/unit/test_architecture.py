import re
import subprocess
import sys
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
    steps = re.findall(r"^\| \d+ \| `(?:\w+\.)?(\w+)` \| `(\S+)` \|", PAGE, re.M)
    assert 0 < len(steps) <= 15
    assert [step for step in steps if f"def {step[0]}(" not in source_of(step[1])] == []


def test_every_file_that_the_page_names_exists():
    names = {name for name in re.findall(r"`([\w/]+/\w+\.py)`", PAGE) if "NAME" not in name}
    assert len([*map(source_of, names)]) > 15


def test_a_client_needs_no_more_than_the_api_image_has():
    code = "import sys, histopick; histopick.Client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "httpx2" in loaded
    assert {"cv2", "h5py", "PIL", "scipy", "skimage", "torch"}.isdisjoint(loaded)

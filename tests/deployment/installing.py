import importlib.metadata
import subprocess
import venv


def installed(package, libraries, folder, without=()):
    """The `bin` of a new environment that borrows another's libraries, and so never changes it."""
    venv.create(folder, symlinks=True)
    [own], [borrowed] = (root.glob("lib/*/site-packages") for root in (folder, libraries))
    hidden = {file.parts[0] for name in without for file in importlib.metadata.files(name)}
    (links := folder / "libraries").mkdir()
    for entry in borrowed.iterdir():
        if entry.name not in hidden:
            (links / entry.name).symlink_to(entry)
    (own / "libraries.pth").write_text(str(links))
    pip = [folder / "bin/python", "-m", "pip", "install", "--no-index", "--no-deps"]
    pip += ["--no-build-isolation", "--ignore-installed", "--no-compile", package]
    subprocess.run(pip, check=True, capture_output=True)
    return folder / "bin"

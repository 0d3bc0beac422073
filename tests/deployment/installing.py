import subprocess
import venv


def installed(package, libraries, folder):
    """The `bin` of a new environment that borrows another's libraries, and so never changes it."""
    venv.create(folder, symlinks=True)
    [own], [borrowed] = (root.glob("lib/*/site-packages") for root in (folder, libraries))
    (own / "libraries.pth").write_text(str(borrowed))
    pip = [folder / "bin/python", "-m", "pip", "install", "--no-index", "--no-deps"]
    pip += ["--no-build-isolation", "--ignore-installed", "--no-compile", package]
    subprocess.run(pip, check=True, capture_output=True)
    return folder / "bin"

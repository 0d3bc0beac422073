"""Two ways to give a container its programs and files: an installed wheel, or its built image."""

import json
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.processes import until


@dataclass
class Installed:
    """The `bin` folders of the API and of the workers. Each volume is a folder of another name."""

    api: Path
    worker: Path

    def create(self, container, folder, backup, cleanup):
        (folder / "tmp").mkdir()
        programs = self.api if container.image == "histopick-api" else self.worker
        variables = {"PATH": f"{programs}:{os.defpath}", "HOME": "/tmp", "HISTOPICK_HOME": "/data"}
        places = {"/tmp": folder / "tmp", "/data": folder / "data", "/backup": backup}
        return _Plain(["histopick"], variables, places)


@dataclass
class _Plain:
    entrypoint: list
    variables: dict
    places: dict

    def moved(self, text):
        return re.sub(r"(?<![\w/])/(tmp|data|backup)\b", lambda m: str(self.places[m[0]]), text)

    def popen(self, command, **options):
        return subprocess.Popen(command, **options)

    def file(self, path):
        return Path(self.moved(path))


@dataclass
class Built:
    """buildah's images of one tag. bubblewrap starts them, on this machine's network."""

    tag: str
    stand_ins: dict  # for the images that this release did not have

    def create(self, container, folder, backup, cleanup):
        image = f"localhost/{self.stand_ins.get(container.image, container.image)}:{self.tag}"
        config = json.loads(_buildah("inspect", "--type=image", image))["OCIv1"]["config"]
        cleanup.callback(_buildah, "rm", name := _buildah("from", "--pull-never", image))
        root = Path(_buildah("mount", name))
        user = int(container.user or config["User"].partition(":")[0])
        mounts = {}
        for path, kind in container.mounts.items():
            mounts[path] = source = backup if path == "/backup" else folder / Path(path).name
            source.mkdir(exist_ok=True)
            own = (root / path[1:]).stat() if kind == "volume" else None
            owner, group, mode = {
                "volume": own and (own.st_uid, own.st_gid, own.st_mode),
                "bind": (user, user, 0o755),
                "emptyDir": (0, user, 0o2777),
                "claim": (0, user, 0o2775),
            }[kind]
            os.chown(source, owner, group)
            source.chmod(mode)
        prefix = ["bwrap", "--bind", root, "/", "--dev", "/dev", "--proc", "/proc", "--chdir", "/"]
        prefix += ["--perms", "1777", "--tmpfs", "/dev/shm", "--unshare-pid", "--as-pid-1"]
        prefix += [word for path, source in mounts.items() for word in ("--bind", source, path)]
        prefix += ["--remount-ro", "/"] if container.read_only else []
        prefix += ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        prefix += ["--no-new-privs", "--bounding-set=-all"]
        variables = dict(pair.split("=", 1) for pair in config["Env"])
        return _Confined(config["Entrypoint"], variables, prefix, mounts | {"/": root})


@dataclass
class _Confined:
    entrypoint: list
    variables: dict
    prefix: list
    mounts: dict

    def moved(self, text):
        return text

    def popen(self, command, **options):
        return _Wrapped([*self.prefix, *command], **options)

    def file(self, path):
        mount = next(mount for mount in self.mounts if Path(path).is_relative_to(mount))
        return self.mounts[mount] / Path(path).relative_to(mount)


class _Wrapped(subprocess.Popen):
    def send_signal(self, number):
        """As an engine does, to the container's first process."""
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children")
        until(lambda: self.poll() is not None or children.read_text())
        with suppress(OSError, ValueError):  # it has ended
            if self.returncode is None:
                os.kill(int(children.read_text()), number)


def _buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()

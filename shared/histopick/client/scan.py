"""From the files of a training run to one record per epoch. A bad file stops only itself."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from histopick.client.api import Api
from histopick.client.weights import prepare_weights
from histopick.encoders.discovery import RANDOM_PREFIX, STORED
from histopick.encoders.files import CheckpointFile
from histopick.encoders.hub import HUB_PREFIX
from histopick.errors import HistopickError, InputError
from histopick.files import digest_of
from histopick.schemas.common import MAX_EPOCH
from histopick.schemas.runs import CheckpointUpdate
from histopick.schemas.selections import TableOptions
from histopick.tables.reading import read_table


@dataclass(frozen=True)
class SavedEpoch:
    epoch: int
    file: CheckpointFile
    size: int
    model: str
    update: CheckpointUpdate


@dataclass
class CheckpointScan:
    api: Api
    files: list[CheckpointFile]
    problems: list[str] = field(default_factory=list)
    is_whole: bool = True  # so that a lone file may do without an epoch
    pruned: Collection[str | None] = ()  # weights that the run has let go of, and is not sent again
    _has_guessed: bool = False

    def epochs(self, *, upload: bool = True) -> Iterator[SavedEpoch]:
        seen: dict[int, SavedEpoch] = {}
        losses = cache(losses_in_dino_log)
        with self.api.reporter.task("Reading checkpoints", len(self.files)) as progress:
            for file in self.files:
                try:
                    if (
                        self.pruned
                        and prepare_weights(self.api, file, upload=False).digest in self.pruned
                    ):
                        continue
                    weights = prepare_weights(self.api, file, upload=upload)
                    if (first := next(iter(seen.values()), None)) and first.model != weights.model:
                        raise InputError(
                            f"{file.path} is {weights.model}, but {first.file.path} is "
                            f"{first.model}; only the second is used. Make them separate runs."
                        )
                    # `last.safetensors` has no epoch, but needs none if it repeats another file.
                    repeats = any(saved.update.weights == weights.digest for saved in seen.values())
                    epoch = self._epoch(file, weights.epoch, repeats)
                    if epoch is not None and epoch not in seen:
                        logged = losses(file.path.parent) if weights.epoch is not None else {}
                        update = {
                            "weights": weights.digest,
                            "file": file.label,
                            "step": weights.step,
                            "loss": logged.get(epoch, weights.loss),
                        }
                        checked = CheckpointUpdate.checked(update, file.path)
                        seen[epoch] = SavedEpoch(epoch, file, weights.size, weights.model, checked)
                        yield seen[epoch]
                    elif epoch is not None and seen[epoch].update.weights != weights.digest:
                        raise InputError(
                            f"{file.path} and {seen[epoch].file.path} are both epoch {epoch}, with "
                            "other weights; only the second is used. Make them separate runs."
                        )
                except InputError as error:
                    self.problems.append(str(error))
                progress.advance(1)

    def record(self, run: int, epochs: Iterable[SavedEpoch]) -> int:
        """Gives how many the run took. Its picks wait for more, until it is reconciled."""
        taken = 0
        for saved in epochs:
            try:
                self.api.put_checkpoint(
                    run, saved.epoch, saved.update.model_copy(update={"more_follow": True})
                )
                taken += 1
            except InputError as error:
                self.problems.append(f"{saved.file.path}: {error}")
        return taken

    def _epoch(self, file: CheckpointFile, stored: int | None, repeats: bool) -> int | None:
        epoch = file.epoch_in_name() if stored is None else stored
        if epoch is None and repeats:
            return None
        if epoch is None and self.is_whole and len(self.files) == 1:
            return 0
        if epoch is None or epoch > MAX_EPOCH:
            raise InputError(
                f"{file.label} stores no epoch, and its name holds none. "
                "Put the epoch in its name, or evaluate it as a run of its own."
            )
        if stored is None and file.has_several_numbers() and not self._has_guessed:
            self._has_guessed = True
            self.api.reporter.note(
                f"{file.label} is taken as epoch {epoch}, its last number. If that is wrong, "
                "put `epoch` before the right one in each name, and start a new run."
            )
        return epoch


def default_run_name(source: str) -> str:
    if source.startswith((HUB_PREFIX, RANDOM_PREFIX)) or STORED.fullmatch(source):
        return re.sub(r"[/\\:@]", "-", source.removeprefix(HUB_PREFIX))[-150:].strip()
    # Many runs keep their files in a folder named `checkpoints`.
    path = Path(source).expanduser().resolve()
    return f"{path.name[:100].strip()}-{digest_of(os.fsdecode(path))[:6]}"


def losses_in_dino_log(folder: Path) -> dict[int, float]:
    """Training loss by stored epoch, which in DINO is one more than the epoch in its log."""
    try:
        log = read_table(folder / "log.txt", TableOptions()).to_columns()
    except HistopickError:
        return {}  # the loss is only shown, so a missing or foreign log is no reason to stop
    losses = zip(log["epoch"], log.get("train_loss", []), strict=False)
    return {int(e) + 1: loss for e, loss in losses if e is not None and loss is not None}

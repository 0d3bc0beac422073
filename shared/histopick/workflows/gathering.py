"""Take a run's results from the folder that its shards wrote to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from histopick._utils.text import counted
from histopick.client.api import Api
from histopick.client.scan import SavedEpoch
from histopick.errors import DamagedError
from histopick.evaluation.result_files import ResultFiles
from histopick.schemas.runs import RunInfo
from histopick.schemas.suites import HELD_OUT


@dataclass(frozen=True)
class Gathering:
    api: Api
    folder: Path
    run: RunInfo

    def before_each(self, epochs: Iterable[SavedEpoch]) -> Iterator[SavedEpoch]:
        """Gather each epoch's results before it is recorded, so it queues only what it lacks."""
        files, evaluations = ResultFiles(self.folder), self.run.evaluations
        protocols = {each.protocol.digest for each in evaluations}
        for_all = {e.protocol.digest for e in evaluations if not e.name.startswith(HELD_OUT)}
        wanted = found = unlike = 0
        for saved in epochs:
            there = files.protocols(weights := str(saved.update.weights))
            taken = {digest for digest in there & protocols if self._take(files, weights, digest)}
            wanted, found = wanted + len(for_all), found + len(taken & for_all)
            unlike += len(there - protocols) if for_all - taken else 0
            yield saved
        if wanted:
            self.api.reporter.status(f"{self.folder} has {found:,} of {counted(wanted, 'result')}.")
        if unlike:
            self.api.reporter.note(
                f"{self.folder} also has {counted(unlike, 'result')} for these checkpoints under "
                "other settings, which are not used. If the shards were meant for this command, "
                "give every command the same data, options and kind of device, and use a new "
                "run's name."
            )

    def _take(self, files: ResultFiles, weights: str, protocol: str) -> bool:
        home = self.api.http.embedded
        try:
            if home and not home.has_result(weights, protocol):
                if (result := files.read(weights, protocol)) is None:
                    return False
                home.add_result(result)
        except DamagedError as error:
            self.api.reporter.note(str(error))
            return False
        return True

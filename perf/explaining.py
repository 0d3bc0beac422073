"""What the floor and the explanation add to an evaluation of the tiny DINO run on Kather."""

from statistics import median

import histopick
from histopick.schemas.selections import SelectionRequest
from perf.timing import seconds
from tools.folders import KATHER, real_data, scratch_home
from tools.targets import report

with scratch_home(), histopick.Client() as client:
    run, data = real_data() / "checkpoints/dino-run", {"crc": real_data() / KATHER}
    whole = seconds(lambda: histopick.evaluate(run, "run", None, data, client=client))
    api, number = client.api, client.run("run").id
    *others, floor = api.jobs(number)
    assert floor.epoch is None
    report(
        "The floor's time, over a checkpoint's",
        [floor.seconds / median(j.seconds for j in others)],
        at_most=1.1,
    )

    def select_and_explain() -> None:
        api.select(SelectionRequest(run=number, store=False))
        query = {"since": others[1].epoch, "until": others[0].epoch, "column": "crc_f1"}
        api.http.send("GET", f"/runs/{number}/losses", params=query)

    shares = [100 * seconds(select_and_explain) / whole for _ in range(3)]
    report("A whole selection with its explanation, of the evaluation", shares, "%", at_most=2)

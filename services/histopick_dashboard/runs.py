"""Runs, their checkpoints, and comparisons."""

import io
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote, urlencode

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool

from histopick.render.charts.figures import drawn, of_sites, selection_figures, spectrum
from histopick.render.charts.plots import runs_figure
from histopick.render.charts.rendering import MEDIA_TYPES, Format, Spec, rendered
from histopick.render.comparison import legend_of, parts_of
from histopick.schemas.comparisons import Comparison
from histopick.schemas.explanations import Losses
from histopick.schemas.jobs import RunProgress
from histopick.schemas.runs import Chart, CheckpointInfo, RunInfo, RunOrder, RunSummary
from histopick.schemas.selections import Selection, titled
from histopick.scores.outcome import BY_SITE, SITE_ITEMS, WORST_SITE
from histopick_dashboard.visit import Visit

router = APIRouter()


@dataclass
class _Choices:
    """What a visitor has switched. Nothing of it is stored."""

    shown: Annotated[list[str] | None, Query()] = None  # the benchmarks that had a switch
    vote: Annotated[list[str] | None, Query()] = None  # and those of them that are on
    smooth: bool = False
    raw: bool = False

    @property
    def off(self) -> list[str]:
        return [name for name in self.shown or () if name not in (self.vote or ())]

    @property
    def is_tried(self) -> bool:
        return bool(self.off or self.smooth)

    @property
    def query(self) -> str:
        """Return what a link needs to keep the what-if."""
        pairs = [*(("shown", name) for name in self.off), *[("smooth", "true")] * self.smooth]
        return f"?{urlencode(pairs)}" if pairs else ""

    async def selection(self, visit: Visit, run: int) -> Selection:
        body = {
            "run": run,
            "ignore": self.off,
            "smooth": self.smooth,
            "allow_empty": True,
            "store": False,
        }
        return Selection.model_validate_json(
            (await visit.send("POST", "/selections", json=body)).content
        )


Choices = Annotated[_Choices, Depends()]


@router.get("/")
async def runs(
    visit: Visit,
    search: str = "",
    sort: RunOrder = "newest",
    after: int = -1,
    run: Annotated[list[int] | None, Query()] = None,
) -> Response:
    page = await visit.rows(RunSummary, "/runs", search=search.strip(), sort=sort, after=after)
    return visit.page(
        "runs.html", runs=page, search=search, sort=sort, after=after, ticked=run or []
    )


@router.get("/runs/{run_id}")
async def run(visit: Visit, run_id: int, choices: Choices) -> Response:
    info, selection = (
        await visit.get(RunInfo, f"/runs/{run_id}"),
        await choices.selection(visit, run_id),
    )
    roles, losses = selection.columns.items(), Losses()
    if selection.explanation and (query := selection.losses_query()):
        try:
            losses = await visit.get(Losses, f"/runs/{run_id}/losses", **query)
        except HTTPException as error:
            selection.warn_of_unread_losses(error.detail)
        selection.explanation.losses = losses
    return visit.page(
        "run.html",
        run=info,
        selection=selection,
        choices=choices,
        link=lambda epoch: f"/runs/{run_id}/checkpoints/{epoch}{choices.query}",
        progress=await visit.get(RunProgress, f"/runs/{run_id}/progress")
        if info.jobs_left
        else None,
        tiles=losses.mistakes,
        benchmarks=[n for n, role in roles if role not in ("rank", "ignored") or n in choices.off],
        figures=selection_figures(selection, raw=choices.raw) if info.checkpoints else {},
    )


@router.get("/runs/{run_id}/charts/{name}.{form}")
async def chart(visit: Visit, run_id: int, name: str, form: Format, choices: Choices) -> Response:
    selection = await choices.selection(visit, run_id)
    spec = selection_figures(selection, raw=choices.raw).get(name)
    return await _download(spec, f"{selection.run}-{name}", form)


@router.get("/runs/{run_id}/checkpoints/{epoch}/spectrum.{form}")
async def spectrum_file(visit: Visit, run_id: int, epoch: int, form: Format) -> Response:
    spec = await _spectrum(visit, f"/runs/{run_id}/checkpoints/{epoch}")
    info = await visit.get(RunInfo, f"/runs/{run_id}")
    return await _download(spec, f"{info.axis}{epoch}-spectrum", form)


@router.get("/runs/{run_id}/checkpoints/{epoch}")
async def checkpoint(visit: Visit, run_id: int, epoch: int, choices: Choices) -> Response:
    info, route = await visit.get(RunInfo, f"/runs/{run_id}"), f"/runs/{run_id}/checkpoints/{epoch}"
    found = await visit.get(CheckpointInfo, route)
    may_see, charts = [], defaultdict(list)  # of those datasets that the visitor may see
    for evaluation in info.evaluations:
        if (result := found.results.get(name := evaluation.name)) is None:
            continue
        artifacts = f"{route}/artifacts/{quote(name)}"
        with suppress(HTTPException):
            if result.pictures():
                await visit.send("GET", f"{artifacts}/{quote(result.pictures()[0])}")
                may_see.append(name)
            for file in result.charts():
                charts[name].append(await visit.get(Chart, f"{artifacts}/{file}"))
        if WORST_SITE in result.scores:
            score = titled(evaluation.scoring.score, evaluation.scoring.direction)
            counts = result.details.get(SITE_ITEMS, {})
            charts[name].append(of_sites(score, result.details[BY_SITE], counts))
    selection = await choices.selection(visit, run_id)
    row, table = selection.table["epoch"].index(epoch), selection.table
    computed = {n for e in info.evaluations for n in e.metric_names.values()}
    silent = [
        n for n, role in selection.metrics().items() if role == "ignored" and n not in computed
    ]
    return visit.page(
        "checkpoint.html",
        run=info,
        checkpoint=found,
        selection=selection,
        computed=computed,
        reported={name: table[name][row] for name in silent if table[name][row] is not None},
        choices=choices,
        may_see=may_see,
        charts={name: [(chart, drawn(chart)) for chart in own] for name, own in charts.items()},
        spectrum=await _spectrum(visit, route),
    )


@router.get("/compare")
async def compare(
    visit: Visit, choices: Choices, run: Annotated[list[int] | None, Query()] = None
) -> Response:
    comparison = Comparison(columns=[], rows=[], warnings=[])
    if run:
        comparison = await visit.get(
            Comparison, "/comparison", run=run, ignore=choices.off, curves=True
        )
    ids = {(await visit.get(RunInfo, f"/runs/{n}")).full_name: n for n in dict.fromkeys(run or ())}
    chart, notes = runs_figure(comparison.curves) if comparison.curves else (None, [])
    return visit.page(
        "compare.html",
        comparison=comparison,
        tables=parts_of(comparison) if comparison.columns else [],
        legend=legend_of(comparison),
        choices=choices,
        ids=ids,
        chart=chart,
        notes=notes,
    )


async def _spectrum(visit: Visit, checkpoint: str) -> Spec | None:
    with suppress(HTTPException):
        reply = await visit.send("GET", f"{checkpoint}/artifacts/alpha_req/samples.npz")
        return spectrum(np.load(io.BytesIO(reply.content))["eigenvalues"].tolist())
    return None


async def _download(spec: Spec | None, name: str, form: Format) -> Response:
    if spec is None:
        raise HTTPException(404, "This run has no such chart.")
    content = await run_in_threadpool(rendered, spec, form)
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}.{form}"}
    return Response(content, 200, headers, MEDIA_TYPES[form])

"""`histopick job`"""

from typing import TYPE_CHECKING, Annotated

import typer

from histopick._utils.text import counted, duration
from histopick.errors import InputError
from histopick.schemas.jobs import JobCount, JobInfo, JobLog, JobState
from histopick_cli import options
from histopick_cli.terminal import exit_with, print_result, print_table, say

if TYPE_CHECKING:
    from histopick.client import Client

app = options.group("Look at jobs, cancel them and retry them.")

JobId = Annotated[int, typer.Argument(metavar="ID")]
OneJob = Annotated[int | None, typer.Argument(metavar="[ID]")]
WholeRun = Annotated[str | None, typer.Option(metavar="NAME", help="All such jobs of this run.")]


@app.command("list")
def list_(
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Only this run's.")] = None,
    state: Annotated[JobState | None, typer.Option(help="Only those in this state.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the jobs."""
    with options.connect() as client:
        jobs = client.api.jobs(client.run(run, create=False).id if run else None, state)
    print_result(as_json, jobs, _print_jobs)


@app.command()
def logs(job_id: JobId, as_json: options.Json = False) -> None:
    """Print a job's log."""
    with options.connect() as client:
        log = client.api.http.fetch(JobLog, "GET", f"/jobs/{job_id}/log")
    print_result(as_json, log, log.log.rstrip() or "The log is empty so far.")


@app.command()
def cancel(job_id: OneJob = None, run: WholeRun = None, as_json: options.Json = False) -> None:
    """Stop a job, or all of a run's. The scores that are finished are kept."""
    with options.connect() as client:
        if job_id is None or run:
            count = _for_a_run(client, job_id, run, "cancel")
            print_result(as_json, count, f"Cancelled {counted(count.jobs, 'job')}.")
        else:
            job = client.api.http.fetch(JobInfo, "POST", f"/jobs/{job_id}/cancel")
            print_result(as_json, job, lambda job: _print_jobs([job]))


@app.command()
def retry(job_id: OneJob = None, run: WholeRun = None, as_json: options.Json = False) -> None:
    """Queue a failed or cancelled job again, or all of a run's. With no server, this waits."""
    with options.connect() as client:
        api = client.api
        if job_id is None or run:
            count, own = _for_a_run(client, job_id, run, "retry"), client.run(str(run))
            if api.http.embedded:  # its worker ends with this process
                own._wait(trained=False)
            print_result(as_json, count, f"Retried {counted(count.jobs, 'job')}.")
            exit_with([f"Job {job.id}: {job.error}" for job in api.jobs(own.id, "failed")])
        job = api.retry(job_id)
        if api.http.embedded:
            with api.reporter.task(job.title, 1) as progress:
                job = api.wait_for(job, progress.update)
    print_result(as_json, job, lambda job: _print_jobs([job]))
    raise typer.Exit(1 if job.state == "failed" else 0)


def _for_a_run(client: "Client", job_id: int | None, run: str | None, action: str) -> JobCount:
    if job_id is not None or not run:
        raise InputError("Give either a job's ID or --run NAME.")
    return client.api.http.fetch(JobCount, "POST", f"/runs/{client.api.run(run).id}/jobs/{action}")


def _print_jobs(jobs: list[JobInfo]) -> None:
    if not jobs:
        say("There are no such jobs.")
        return
    print_table(
        ["id", "run", "job", "evaluations", "state", "time"],
        (
            (
                job.id,
                job.run,
                job.title,
                ", ".join(job.evaluations),
                f"running, {job.progress:.0%}" if job.state == "running" else job.state,
                job.seconds and duration(job.seconds),
            )
            for job in jobs
        ),
    )
    for job in jobs:
        if job.error:
            say(f"Job {job.id}: {job.error}", "red")
    for reason in dict.fromkeys(filter(None, (job.waiting for job in jobs))):
        say(reason, "yellow")

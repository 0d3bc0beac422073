"""`histopick job`"""

from typing import Annotated

import typer

from histopick._utils.text import duration
from histopick.schemas.jobs import JobInfo, JobLog, JobState
from histopick_cli import options
from histopick_cli.terminal import print_result, print_table, say

app = options.group("Look at jobs, cancel them and retry them.")

JobId = Annotated[int, typer.Argument(metavar="ID")]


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
def cancel(job_id: JobId, as_json: options.Json = False) -> None:
    """Stop a job. The scores that it has finished are kept."""
    with options.connect() as client:
        job = client.api.http.fetch(JobInfo, "POST", f"/jobs/{job_id}/cancel")
    print_result(as_json, job, lambda job: _print_jobs([job]))


@app.command()
def retry(job_id: JobId, as_json: options.Json = False) -> None:
    """Queue a failed or cancelled job again. With no server, this waits for it."""
    with options.connect() as client:
        job = client.api.retry(job_id)
        if client.api.http.embedded:  # its worker ends with this process
            with client.api.reporter.task(job.title, 1) as progress:
                job = client.api.wait_for(job, progress.update)
    print_result(as_json, job, lambda job: _print_jobs([job]))
    raise typer.Exit(1 if job.state == "failed" else 0)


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

"""The commands, and how their errors end the process."""

import io
import signal
import sys
from typing import Annotated

import typer

import histopick
from histopick.errors import HistopickError, InputError, UnavailableError, from_os_error, with_cause
from histopick_cli.commands import (
    admin,
    checkpoint,
    dataset,
    demo,
    doctor,
    evaluate,
    export,
    job,
    metrics,
    miso,
    run,
    select,
    serve,
    team,
    train,
)
from histopick_cli.terminal import complain

SERVER_MODULES = ("celery", "minio", "psycopg2", "redis")

app = typer.Typer(
    help="Pick the best checkpoint of a self-supervised pathology encoder.\n\n"
    "Start with `evaluate` on a folder of checkpoints, or `select` on a table of scores. "
    "`demo` needs no data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"histopick {histopick.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


app.command()(evaluate.evaluate)
app.command()(select.select)
app.command()(select.explain)
app.command()(select.compare)
app.command()(select.plot)
app.command()(checkpoint.embed)
app.command()(checkpoint.inspect)
app.command()(select.report)
app.command()(export.export)
app.command()(export.prune)
app.command()(dataset.tile)
app.command()(train.train)
app.command()(demo.demo)
app.command()(serve.serve)
app.command()(serve.worker)
app.command()(doctor.doctor)
app.command()(team.history)
app.add_typer(metrics.app, name="metrics")
app.add_typer(miso.app, name="miso")
app.add_typer(dataset.app, name="dataset")
app.add_typer(run.app, name="run")
app.add_typer(job.app, name="job")
app.add_typer(team.tokens, name="token")
app.add_typer(admin.app, name="admin")


def main() -> None:
    # A scheduler's SIGTERM unwinds like Ctrl-C, so that a running job is handed back.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # an ASCII locale has no accents
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="histopick")
        except OSError as error:
            raise from_os_error(error) from None
        except ModuleNotFoundError as error:
            if error.name not in SERVER_MODULES:
                raise
            raise InputError(
                f"A shared platform needs {error.name}. Install histopick with its `server` extra."
            ) from None
    except HistopickError as error:
        complain(with_cause(error) if isinstance(error, UnavailableError) else str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()

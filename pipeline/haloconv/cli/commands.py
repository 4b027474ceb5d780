"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import atexit
import contextlib
import gc
import io
import json
import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Annotated, NoReturn

import typer

import haloconv
from haloconv.base.summary import Summary, printable
from haloconv_workers.core.errors import HaloconvError, JobError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A job file: YAML, JSON or TOML.")]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the job, as in run.workers=4.")
]
Options = Annotated[
    str | None, typer.Option("--storage-options", metavar="YAML", help="For a URL, as in '{endpoint_url: ...}'.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show tracebacks, and the workers' logs.")]


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {printable(record.getMessage())}", file=sys.stderr)


def _stop(number: int, _: object) -> NoReturn:
    # A second signal must not break off the clean-up.
    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.signal(kind, signal.SIG_IGN)
    raise KeyboardInterrupt(signal.Signals(number).name)


@contextlib.contextmanager
def _command(as_json: bool, verbose: bool) -> Iterator[None]:
    """Turn expected failures into a message and an exit status."""
    logging.getLogger("haloconv").addHandler(_Warnings())
    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.signal(kind, _stop)
    try:
        yield
    except (HaloconvError, KeyboardInterrupt) as error:
        if verbose:
            traceback.print_exc()
        stopped = f"Stopped by {error}. Finished blocks are kept: run the job again to continue."
        message = stopped if isinstance(error, KeyboardInterrupt) else str(error)
        status = 2 if isinstance(error, JobError) else 1
        print(printable(message), file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message, "exit": status}))
        raise typer.Exit(status) from None


def _show(summary: Summary, as_json: bool, ok: bool = True) -> None:
    print(json.dumps(summary.to_dict(), indent=2) if as_json else summary)
    if not ok:
        raise typer.Exit(1)


def _counts(text: str) -> list[int]:
    try:
        return [int(count) for count in text.replace(",", " ").split()]
    except ValueError:
        raise JobError(
            f'"{text}" is not a list of counts.', "Give one such as 5,10,20.", where="--iterations"
        ) from None


def _version(asked: bool) -> None:
    if asked:
        print(f"haloconv {haloconv.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Filter and deconvolve 2D and 3D images of any size, on CPUs or GPUs.

    A job file names an input, steps and an output. For a first one, run: haloconv example

    Exit 0: done. Exit 2: the job is wrong, and nothing was touched. Exit 1: the run failed, or the output is
    unfinished or wrong.
    """


@app.command()
def run(
    job: JobFile,
    part: Annotated[str | None, typer.Option(metavar="I/N", help="Compute share I of N, in a job array.")] = None,
    sets: Sets = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run a job, or continue its unfinished output."""
    from haloconv.cluster.processes import WorkerProcesses

    with _command(as_json, verbose), WorkerProcesses(verbose) as processes:
        # Most runs need a worker here, and it takes as long to load as the client does.
        processes.start(1)
        from haloconv.cli.progress import watching
        from haloconv.running.runner import execute_with

        loaded = haloconv.Job.load(job, sets or ())
        with watching() as watcher:
            report = execute_with(processes, loaded, None, part, watcher)
        _show(report, as_json)


@app.command()
def plan(job: JobFile, sets: Sets = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Check a job and say how it would run. Nothing is written."""
    with _command(as_json, verbose):
        _show(haloconv.plan(haloconv.Job.load(job, sets or ())), as_json)


@app.command()
def preview(
    job: JobFile,
    select: Annotated[
        list[str] | None, typer.Option(metavar="AXIS=WHICH", help="A plane or a range, as in z=40 or x=0:1000.")
    ] = None,
    of: Annotated[str | None, typer.Option(metavar="NAME", help="The result to draw. By default the last.")] = None,
    out: Annotated[str, typer.Option(help="The picture to write.")] = "preview.png",
    iterations: Annotated[
        str | None, typer.Option(metavar="N,N", help="Deconvolve with each of these counts, as in 5,10,20.")
    ] = None,
    sets: Sets = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compute one plane, and draw it before and after."""
    with _command(as_json, verbose):
        chosen = {axis: which for axis, _, which in (text.partition("=") for text in select or ())}
        counts = None if iterations is None else _counts(iterations)
        picture = haloconv.preview(haloconv.Job.load(job, sets or ()), chosen, of=of, iterations=counts)
        picture.save(out)
        _show(picture, as_json)


@app.command()
def weights(
    job: JobFile,
    out: Annotated[str, typer.Option(help="The folder to write to.")] = ".",
    sets: Sets = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Save and draw the kernels and PSFs as the job uses them."""
    with _command(as_json, verbose):
        from haloconv.inspecting.weights import save_weights

        _show(save_weights(haloconv.Job.load(job, sets or ()), out), as_json)


@app.command()
def status(
    output: Annotated[str, typer.Argument(help="An output's path or URL.")],
    options: Options = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Say how far an output has got."""
    with _command(as_json, verbose):
        from haloconv.inspecting.status import read_status

        found = read_status(output, options)
        _show(found, as_json, found.finished)


@app.command()
def verify(
    job: JobFile,
    everything: Annotated[bool, typer.Option("--all", help="Check every value.")] = False,
    samples: Annotated[int, typer.Option(min=1, help="Regions to check.")] = 32,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the regions.")] = 0,
    sets: Sets = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check a finished output against a float64 reference."""
    with _command(as_json, verbose):
        verdict = haloconv.verify(haloconv.Job.load(job, sets or ()), all=everything, samples=samples, seed=seed)
        _show(verdict, as_json, verdict.ok)


@app.command()
def info(
    path: Annotated[str, typer.Argument(help="A store or file.")],
    sets: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A key of a job's input, as in series=1.")
    ] = None,
    options: Options = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show the axes, voxel sizes and storage of an input."""
    with _command(as_json, verbose):
        from haloconv.inspecting.info import read_info

        _show(read_info(path, options, sets or ()), as_json)


@app.command()
def example(folder: Annotated[str, typer.Argument(help="The folder to write to.")] = ".") -> None:
    """Write a small stack and a job to try the commands on."""
    with _command(as_json=False, verbose=False):
        from haloconv.cli.example import write_example

        stack, job = write_example(folder)
        print(printable(f"Wrote {stack} and {job}."))


@app.command()
def schema() -> None:
    """Print the JSON Schema of job files, for editors."""
    from haloconv.job.schema import job_schema

    print(json.dumps(job_schema(), indent=2))


def main() -> None:
    # Imports make many objects and little garbage. Looking through those, also at exit, takes a tenth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may have letters that the locale's encoding lacks. Python already escapes those on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="haloconv")

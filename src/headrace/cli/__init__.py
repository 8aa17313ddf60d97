"""The `headrace` command."""

import sys
from collections.abc import Sequence

import typer

from headrace.cli import bench, cache, doctor, explain, run, tune
from headrace.cli.compile import compile_bundle
from headrace.cli.exec import execute
from headrace.cli.terminal import complain
from headrace.errors import HeadraceError, InputError, ModelError

FAILED, BAD_INPUT = 1, 2

app = typer.Typer(
    help="Run, measure, explain and tune ONNX models. Each command's --help has examples.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(bench.bench)
app.command()(explain.explain)
app.command()(tune.tune)
app.command("compile")(compile_bundle)
app.command()(cache.cache)
app.command()(doctor.doctor)
app.command("exec", context_settings={"allow_interspersed_args": False})(execute)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        outcome = typer.main.get_command(app).main(arguments or ["--help"], "headrace", standalone_mode=False)
        # `exec` hands back its program, so that the parser never sees that program's exceptions.
        return int(outcome() if callable(outcome) else outcome or 0)
    except typer.TyperException as error:
        complain(error.format_message())
        return BAD_INPUT
    except (HeadraceError, MemoryError) as error:
        complain(str(error) or "out of memory")
        return BAD_INPUT if isinstance(error, InputError | ModelError) else FAILED

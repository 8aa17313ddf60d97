"""`headrace exec`."""

import atexit
import builtins
import json
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TextIO

from typer import Argument, Option

import headrace
from headrace.cli import flags
from headrace.cli.terminal import complain, printable
from headrace.errors import DeviceError, HeadraceError, InputError


def execute(
    program: Annotated[list[str], Argument(metavar="SCRIPT [ARGS]...", help="What you would give to python.")],
    is_module: Annotated[bool, Option("-m", help="SCRIPT is the name of a module.")] = False,
    device: Annotated[
        str | None,
        Option("--device", metavar="DEVICE", help="auto, cpu, cuda:N or hip:N, whatever the program asks for."),
    ] = None,
    graphs: flags.Graphs = None,
    models: Annotated[
        str | None,
        Option("--models", metavar="JSON", help="""Keywords by file name, as in '{"*_rec*.onnx": {"lanes": 2}}'."""),
    ] = None,
    timeline: flags.Trace = None,
    summary: Annotated[bool, Option("--summary", help="At exit, explain each model on stderr.")] = False,
    as_json: Annotated[
        bool, Option("--json", help="At exit, print the summary on stdout. The program's own goes to stderr.")
    ] = False,
) -> Callable[[], int]:
    """Run an unchanged Python program on Headrace.

    Options go before SCRIPT. All that follows it is the program's, and so is the exit code.

    \b
    Examples:
      headrace exec --summary app.py --port 8000
      headrace exec --device cuda -m package.tool page.png
    """
    target = program[0]
    if not is_module and not os.path.exists(target):
        raise InputError(f"there is no script {target!r}; for a module, use -m")
    flags.check_trace(timeline, Path(target))
    try:
        by_pattern = None if models is None else json.loads(models)
    except ValueError as error:
        raise InputError(f"--models is not JSON: {error}") from error
    try:
        with redirect_stdout(sys.stderr):  # ONNX Runtime prints some of its troubles to stdout
            headrace.install(device, models=by_pattern, graphs="auto" if graphs is None else graphs)
    except ImportError as error:
        raise DeviceError(f"ONNX Runtime cannot be imported ({error}); `headrace doctor` has the fix") from error
    # Handlers run last to first, so these follow the program's own and precede the closing of its sessions.
    if timeline is not None:
        tracing = ExitStack()
        tracing.enter_context(headrace.trace(timeline))
        atexit.register(_write_trace, tracing)
    if as_json or summary:
        atexit.register(_print_summary, _take_stdout() if as_json else None, os.getpid())
    if is_module:
        return partial(_as_python, partial(_run_module, target), ["-m", *program[1:]], os.getcwd())
    if pkgutil.get_importer(target) is not None:  # a folder or a zip file
        return partial(_as_python, partial(_run_folder, target), program, None)
    return partial(_as_python, partial(_run_script, target), program, str(Path(target).resolve().parent))


def _new_main() -> dict[str, Any]:
    """runpy's public functions would take `__main__` away before the program's threads end."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    return vars(main)


def _run_module(name: str) -> None:
    main = _new_main()
    _, spec, code = runpy._get_module_details(name)  # type: ignore[attr-defined]
    sys.argv[0] = spec.origin
    runpy._run_code(code, main, None, "__main__", spec)  # type: ignore[attr-defined]


def _run_folder(path: str) -> None:
    sys.path.insert(0, os.path.join(os.getcwd(), path))
    _, spec, code = runpy._get_main_module_details()  # type: ignore[attr-defined]
    runpy._run_code(code, _new_main(), None, "__main__", spec)  # type: ignore[attr-defined]


def _run_script(path: str) -> None:
    main = _new_main()
    path = os.path.join(os.getcwd(), path)
    loader = SourceFileLoader("__main__", path)
    main.update(__file__=path, __loader__=loader, __cached__=None)
    try:
        source = loader.get_data(path)
    except OSError as error:
        raise ImportError(f"cannot read {path!r}: {error.strerror}") from error
    exec(compile(source, path, "exec", dont_inherit=True), main)


def _as_python(start: Callable[[], object], arguments: list[str], folder: str | None) -> int:
    sys.argv = list(arguments)
    if not sys.flags.safe_path:
        sys.path[:1] = [folder] if folder else []
    try:
        start()
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
            frames = frames.tb_next
        if frames is None and isinstance(error, ImportError):  # the program itself was not found
            raise InputError(str(error)) from error
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _take_stdout() -> TextIO:
    """By its descriptor, so that native code and child processes are moved too."""
    ours = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return ours


def _write_trace(tracing: ExitStack) -> None:
    try:
        tracing.close()
    except HeadraceError as error:
        complain(str(error))


def _print_summary(for_json: TextIO | None, process: int) -> None:
    from headrace.dropin import summaries
    from headrace.dropin.swap import unmatched_patterns

    if os.getpid() != process:  # a forked child inherits the handler
        return
    patterns = unmatched_patterns()
    if for_json is not None:
        summary = {"models": summaries()} | ({"unmatched": patterns} if patterns else {})
        print(json.dumps(summary, indent=2), file=for_json, flush=True)
    else:
        parts = [f"headrace: {model['model']}\n{model['explain']}" for model in summaries()]
        parts = parts or ["headrace: this process opened no model."]
        parts += [f"headrace: the pattern {pattern!r} of `models` matched no model's file." for pattern in patterns]
        print(printable("\n\n".join(parts)), file=sys.stderr)

"""`headrace cache`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from headrace.cli import flags
from headrace.cli.terminal import show, table
from headrace.shapes.specs import format_bytes
from headrace.stored.cache import Entry, open_cache, read_body


def cache(
    action: Annotated[Literal["list", "clear"], Argument(metavar="[list|clear]", help="What to do.")] = "list",
    folder: Annotated[Path | None, Option("--cache-dir", metavar="FOLDER", help="In place of the user's.")] = None,
    as_json: flags.Json = False,
) -> None:
    """List or clear what is kept for the next start.

    \b
    Examples:
      headrace cache
      headrace cache clear --cache-dir /var/cache/models
    """
    if (opened := open_cache(folder)) is None:
        show({"folder": None, "bytes": 0, "entries": []}, "The cache is off; see HEADRACE_CACHE_DIR.", as_json)
        return
    entries = [_described(entry) for entry in opened.entries()]
    total = sum(entry["bytes"] for entry in entries)
    amount = f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {format_bytes(total)}"
    if action == "clear":
        opened.clear()
        text = f"Removed {amount}, from {opened.path}."
    else:
        rows = [(f"  {e['kind']}", format_bytes(e["bytes"]), e["used"], e["about"]) for e in entries]
        text = f"{opened.path} holds {amount}, of at most {format_bytes(opened.limit)}.\n{table(rows, range(1, 2))}"
    show({"folder": str(opened.path), "bytes": total, "limit": opened.limit, "entries": entries}, text.strip(), as_json)


def _described(entry: Entry) -> dict[str, Any]:
    kind = entry.path.parent.name
    if entry.path.suffix == ".mxr":
        about = "compiled by MIGraphX"
    elif (body := read_body(entry.path)) is None:
        about = "damaged, or from a newer Headrace; it is ignored"
    elif kind == "programs":
        about = "a graph specialised for one bucket"
    elif kind == "plans":
        about = f"model {body['model']}, for {body['goal']} on {body['machine'].get('device')}"
    else:
        about = f"{body['model']} on {body['device']}" if kind == "shapes" else "of a large file"
    used = datetime.fromtimestamp(entry.used).isoformat(" ", "seconds")
    return {"kind": kind, "file": entry.path.name, "bytes": entry.size, "used": used, "about": about}

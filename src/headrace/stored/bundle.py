"""A model, its plan and its compiled programs in one file: an uncompressed zip that starts with a list of checksums."""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO, Any
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from headrace.backends import PROGRAM_SUFFIX
from headrace.backends.folder import PrivateFolder
from headrace.errors import HeadraceError, InputError, ModelError
from headrace.stored import digests, documents
from headrace.stored.plan import Plan
from headrace.writing import whole_file

VERSION = 1
MOST_MEMBERS = 1 << 14
_MANIFEST, _PLAN, _GRAPH = "headrace-bundle.json", "plan.json", "model/headrace-model.onnx"
_NAME_AT = 30  # in a zip's first header
_PROGRAM = re.compile(rf"programs/[0-9a-f-]+\.({PROGRAM_SUFFIX}|json)")
"""Compiled programs and specialised graphs. A reader passes over members that it does not know."""
_LARGEST = {_MANIFEST: documents.LARGEST_DOCUMENT, _PLAN: documents.LARGEST_DOCUMENT, _GRAPH: 2 << 30}


def is_bundle(model: Any) -> bool:
    if not isinstance(model, str | os.PathLike) or not os.path.isfile(model):
        return False
    with suppress(OSError), open(model, "rb") as file:
        start = file.read(_NAME_AT + len(_MANIFEST))
        return start[:2] == b"PK" and (start[_NAME_AT:] == _MANIFEST.encode() or Path(model).suffix == ".headrace")
    return False


def model_files(model: Path) -> dict[str, Path]:
    """By their names in a bundle."""
    found = {_GRAPH: model}
    homes = (model.parent.resolve(), model.resolve().parent)  # a download cache links both into another folder
    for location in digests.hash_file(model, is_graph=True)[1]:
        path = model.parent / location
        if not _stays_inside(location) or not any(path.resolve().is_relative_to(home) for home in homes):
            raise ModelError(f"{str(model)!r} keeps weights in {location!r}, outside its folder; put them beside it")
        found[_member(location)] = path
    return found


def write(path: Path, model: Path, plan: Plan, programs: Path) -> dict[str, int]:
    """Returns each member's size."""
    found = {f"programs/{each.name}": each for each in sorted(programs.glob("*"))}
    members = model_files(model) | {name: each for name, each in found.items() if _PROGRAM.fullmatch(name)}
    if len(members) + 2 > MOST_MEMBERS:
        raise ModelError(f"a bundle holds at most {MOST_MEMBERS:,} files; save the weights in one")
    sums = {_PLAN: hashlib.sha256(plan.encode()).hexdigest()} | {n: digests.hash_file(p)[0] for n, p in members.items()}
    with whole_file(path) as file, ZipFile(file, "w") as archive:
        archive.writestr(ZipInfo(_MANIFEST), documents.encode("bundle", VERSION, {"sha256": sums}))
        archive.writestr(ZipInfo(_PLAN), plan.encode())
        for name, source in members.items():
            with source.open("rb") as content, archive.open(ZipInfo(name), "w", force_zip64=True) as member:
                shutil.copyfileobj(content, member)
        if digests.of_file(model, None) != plan.model:
            raise ModelError(f"{str(model)!r} has changed since its plan was made")
        return {member.filename: member.file_size for member in archive.infolist()}


def read_plan(path: Path) -> Plan:
    with _opened(path) as reader:
        return reader.plan()


class Unpacked:
    """A bundle's files, checked, in a private folder."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as on_failure:
            with _opened(path) as reader:
                self.plan, self.folder = reader.plan(), PrivateFolder()
                on_failure.callback(self.close)
                self.model, self.programs = self.folder.path / _GRAPH, self.folder.path / "programs"
                self._unpack(reader)
            on_failure.pop_all()

    def close(self) -> None:
        """They also go when this object does."""
        self.folder.close()

    def _unpack(self, reader: "_Reader") -> None:
        self._extract(reader, _GRAPH)
        weights = {}
        for location in digests.weight_locations(self.model, f"the model in {reader.label}"):
            if not _stays_inside(location) or _member(location) not in reader.sums:
                raise ModelError(f"the model in {reader.label} keeps weights in {location!r}, outside the bundle")
            weights[location] = reader.sums[_member(location)]
        if digests.combine(self.model.stat().st_size, reader.sums[_GRAPH], weights) != self.plan.model:
            raise ModelError(f"the plan in {reader.label} is for another model; compile the bundle again")
        for name in {*map(_member, weights), *filter(_PROGRAM.fullmatch, reader.sums)} - {_GRAPH}:
            self._extract(reader, name)

    def _extract(self, reader: "_Reader", name: str) -> None:
        (target := self.folder.path / name).parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            reader.copy(name, file)


class _Reader:
    """An open bundle, whose members are checked as they are read."""

    def __init__(self, archive: ZipFile, label: str, size: int) -> None:
        self._archive, self.label = archive, label
        members = archive.infolist()
        if len(members) > MOST_MEMBERS:
            raise ModelError(f"{label} holds {len(members):,} files, and the limit is {MOST_MEMBERS:,}")
        for member in members:
            if (problem := _problem(member)) is not None:
                raise ModelError(f"{label} is refused: its member {member.filename!r} {problem}")
        if sum(member.file_size for member in members) > size:
            raise BadZipFile("its members claim more bytes than it has")
        names = sorted(member.filename for member in members if member.filename != _MANIFEST)
        if len(names) != len(members) - 1:
            raise ModelError(f"{label} is not a Headrace bundle: it needs one {_MANIFEST}")
        sums = documents.parse(archive.read(_MANIFEST), label, "bundle", VERSION).get("sha256")
        if not isinstance(sums, dict) or sorted(sums) != names or not {_PLAN, _GRAPH} <= sums.keys():
            raise BadZipFile("its members are not those that it lists")
        self.sums: dict[str, str] = sums

    def copy(self, name: str, target: IO[bytes]) -> None:
        digest = hashlib.sha256()
        with self._archive.open(name) as member:
            while chunk := member.read(1 << 20):
                digest.update(chunk)
                target.write(chunk)
        if digest.hexdigest() != self.sums[name]:
            raise BadZipFile(f"{name!r} does not match its checksum")

    def plan(self) -> Plan:
        self.copy(_PLAN, data := BytesIO())
        return Plan.decode(data.getvalue(), f"the plan in {self.label}")


@contextmanager
def _opened(path: Path) -> Iterator[_Reader]:
    label = f"the bundle {str(path)!r}"
    try:
        with ZipFile(path) as archive:
            yield _Reader(archive, label, path.stat().st_size)
    except InputError as error:
        raise ModelError(str(error)) from error
    except HeadraceError:
        raise
    except OSError as error:
        raise ModelError(f"cannot unpack {label}: {error.strerror or error}") from error
    except Exception as error:  # zipfile's errors share no base class
        raise ModelError(f"{label} is damaged or cut short: {error}") from error


def _problem(member: ZipInfo) -> str | None:
    if not _stays_inside(member.filename):
        return "points outside it"
    if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG):
        return "is a link, or no ordinary file"
    if member.compress_type != ZIP_STORED:
        return "is compressed"
    if member.file_size > (limit := _LARGEST.get(member.filename, member.file_size)):
        return f"is over {limit >> 20:,} MiB"
    return None


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and not {"\\", "\0"} & set(name)


def _member(location: str) -> str:
    return str(PurePosixPath("model", location))

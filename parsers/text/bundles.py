"""The members of tar and zip bundles, read in passing. Nothing is written, and a member's name is only text."""

import contextlib
import io
import os
import re
import tarfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from ..errors import InputError
from .sources import STDIN, Source
from .streams import DAMAGE, PIECE_BYTES, TRUNCATED, LimitError, Read, Stream, counted, decompressed, note_damage

MAX_NESTING = 3
MAX_ENTRIES = 2000
# A bundle may unpack to this many bytes, and to so many more for each of its own. Logs shrink 10 to 100 times.
FREE_BYTES = 256 << 20
MAX_RATIO = 200
MAX_HELD_ZIP = 64 << 20  # a zip's index is at its end, so one that cannot seek is held in memory
MAX_NAME = 300
# tarfile and zipfile read these into memory whole, whatever size they claim.
MAX_TAR_HEADER = 32 << 10
MAX_ZIP_INDEX = 4 << 20
TAR_PIECE = 8 << 10  # tarfile drops the whole of a read that meets a cut
ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
TAR_MARKS = (b"ustar\0", b"ustar  \0")
TAR_MARK_AT = 257
ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile unpacks the others with no bound on memory
ZIP_ENCRYPTED = 1
# What the two libraries raise on a header that makes no sense, besides their own errors.
BAD_HEADER = (*DAMAGE, ValueError, OverflowError, IndexError, NotImplementedError, RecursionError)
TOO_MANY = f"holds more than {MAX_ENTRIES:,} entries"


class Entry(NamedTuple):
    """A folder has neither `read` nor `refusal`."""

    name: str
    read: Read | None = None
    refusal: str | None = None


def opened(source: Source) -> Iterator[Source]:
    """The source, or its members if it is a bundle. Each can be read until the next is asked for."""
    return _Walk(source).sources()


def reopened(names: Collection[str]) -> Iterator[Source]:
    """Those of these files and members that can be read again. Each bundle is passed through once."""
    names_in: dict[str, set[str]] = defaultdict(set)
    for name in names:
        if file := _file_behind(name):
            names_in[file].add(name)
    for file, wanted in names_in.items():
        with contextlib.suppress(InputError):  # it may no longer open
            for source in opened(Source(file)):
                if source.name in wanted:
                    yield source
                    wanted.remove(source.name)
                if not wanted:
                    break


def is_a_bundle(head: bytes) -> bool:
    return head.startswith(ZIP_STARTS) or head.startswith(TAR_MARKS, TAR_MARK_AT)


def _file_behind(name: str) -> str | None:
    """The file of this name, or the bundle that the name begins with."""
    ends = [slash.start() for slash in re.finditer("/", name)]
    return next((name[:end] for end in (*ends, len(name)) if os.path.isfile(name[:end])), None)


class _Walk:
    """One pass through an input. The limits hold for all the bundles in it together."""

    def __init__(self, source: Source) -> None:
        self.top = source
        self.allowance = FREE_BYTES
        self.entries = 0
        self.names: Counter[str] = Counter()

    def sources(self) -> Iterator[Source]:
        source = self.top
        with source.open() as file:
            stream = Stream(counted(file.read, self._earn))
            try:
                if stream.head.startswith(ZIP_STARTS) and source.path != STDIN and file.seekable():
                    self.allowance += MAX_RATIO * os.fstat(file.fileno()).st_size
                    yield from self._members(source, _zip_entries(file, source.on_read), depth=1)
                else:
                    yield from self._contents(source, decompressed(stream, source.notes), depth=0)
            except LimitError as limit:
                yield _refused(source, f"{limit}, and was read no further; unpack it and pass the logs")

    def _earn(self, size: int) -> None:
        self.allowance += MAX_RATIO * size
        if self.top.on_read:
            self.top.on_read(size)

    def _spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise LimitError(f"unpacks to more than {MAX_RATIO} times its size")

    def _contents(self, source: Source, stream: Stream, depth: int) -> Iterator[Source]:
        is_zip = stream.head.startswith(ZIP_STARTS)
        if not is_a_bundle(stream.head):
            source.content = stream
            yield source
            source.content = None  # frees its decompressor
        elif depth == MAX_NESTING:
            yield _refused(source, f"is a bundle nested more than {MAX_NESTING} deep")
        elif not is_zip:
            yield from self._members(source, _tar_entries(stream), depth + 1)
        elif len(held := stream.read(MAX_HELD_ZIP + 1)) > MAX_HELD_ZIP:
            yield _refused(source, f"is a zip of more than {MAX_HELD_ZIP >> 20} MiB; pass it as a file of its own")
        else:
            yield from self._members(source, _zip_entries(io.BytesIO(held)), depth + 1)

    def _members(self, bundle: Source, entries: Iterator[Entry], depth: int) -> Iterator[Source]:
        has_files = False
        try:
            for entry in entries:
                self.entries += 1
                if self.entries > MAX_ENTRIES:
                    raise LimitError(TOO_MANY)
                for member in self._member(bundle, entry, depth):
                    has_files = True
                    yield member
        except BAD_HEADER as error:
            note_damage(bundle.notes, error)
        self._spend(0)  # the last member may have met the limit
        if TRUNCATED in bundle.notes:
            yield _refused(bundle, f"is not whole: {bundle.notes[TRUNCATED]}")
        elif not has_files:
            yield _refused(bundle, "holds no files; give the server's log")

    def _member(self, bundle: Source, entry: Entry, depth: int) -> Iterator[Source]:
        member = Source(self._name(bundle, entry), optional=True)
        is_hidden = Path(member.path).name.startswith(".")  # such as the `._boot.log` that macOS adds
        if entry.refusal and not is_hidden:
            yield _refused(member, entry.refusal)
        if entry.read:
            stream = Stream(counted(entry.read, self._spend), member.notes)
            if not is_hidden:
                yield from self._contents(member, decompressed(stream, member.notes, self._spend), depth)
            while stream.read(PIECE_BYTES):  # tarfile would pass over the rest with no limit
                pass
            self._spend(0)

    def _name(self, bundle: Source, entry: Entry) -> str:
        """A name below the bundle's, which is no folder, so that it is never the path of a file."""
        printable = "".join(letter if letter.isprintable() else "?" for letter in entry.name[-MAX_NAME:])
        parts = [part for part in re.split(r"[/\\]", printable) if part not in ("", ".", "..")]
        name = "/".join([bundle.name, *(parts or ["?"])])
        self.names[name] += 1
        return name if self.names[name] == 1 else f"{name} ({self.names[name]})"


def _refused(source: Source, why: str) -> Source:
    return Source(source.name, optional=True, refusal=f"{source.name} {why}")


def _tar_entries(stream: Stream) -> Iterator[Entry]:
    header_bytes: int | None = 0  # None while a member is read

    def count(size: int) -> None:
        nonlocal header_bytes
        if header_bytes is not None:
            header_bytes += size
            if header_bytes > MAX_TAR_HEADER:
                raise LimitError(f"has a header of more than {MAX_TAR_HEADER >> 10} KiB")

    with tarfile.open(fileobj=Stream(counted(stream.read, count)), mode="r|") as archive:
        while info := archive.next():
            header_bytes = None
            yield _tar_entry(archive, info)
            header_bytes = 0
            archive.pax_headers = {}  # or they would pile up, and be copied for each member
        # tarfile takes a cut or a bad header for the end, where there should be zeros and nothing else.
        header_bytes = None
        rest = archive.fileobj.read(PIECE_BYTES) if archive.fileobj else b""
        if not rest or any(rest):
            raise tarfile.ReadError("it does not end as a tar does")


def _tar_entry(archive: tarfile.TarFile, info: tarfile.TarInfo) -> Entry:
    if info.isdir():
        return Entry(info.name)
    if info.isfile() and (file := archive.extractfile(info)):
        return Entry(info.name, lambda size: file.read(min(size, TAR_PIECE)))
    return Entry(info.name, refusal="is a link or a device, and holds nothing; `tar -h` packs what a link points to")


class _BoundedReader(io.BufferedReader):
    """Members are read in pieces, so only a zip's index can be this large."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_ZIP_INDEX:
            raise LimitError(TOO_MANY)
        return super().read(size)


def _zip_entries(file: Any, on_read: Callable[[int], None] | None = None) -> Iterator[Entry]:
    with zipfile.ZipFile(_BoundedReader(file)) as archive:
        for info in archive.infolist():
            if info.filename.endswith("/"):
                yield Entry(info.filename)
            elif info.flag_bits & ZIP_ENCRYPTED:
                yield Entry(info.filename, refusal="is encrypted; unpack it first")
            elif info.compress_type not in ZIP_METHODS:
                yield Entry(info.filename, refusal="is packed by another method than deflate; unpack it first")
            else:
                with archive.open(info) as member:
                    yield Entry(info.filename, cast(io.BufferedIOBase, member).read1)
            if on_read:
                on_read(info.compress_size)

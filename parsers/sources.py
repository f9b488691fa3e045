"""Files, folders and standard input as a stream of UTF-8 chunks that end at a line end."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvforensics.parsers.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

StrPath = str | os.PathLike[str]
STDIN = "-"
CHUNK_BYTES = 4 << 20
MAX_LINE_BYTES = 16 << 20
DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}
ARCHIVE_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


@dataclass
class Source:
    """One input, and what went wrong while it was read."""

    path: str
    optional: bool = False  # found in a folder, so it need not be a log
    on_read: Callable[[int], None] | None = None
    notes: dict[str, str] = field(default_factory=dict)
    ends_in_newline: bool = True
    offset: int = 0  # where to start; only for a file that is plain text
    is_verbatim: bool = True  # the chunks so far are the file's own bytes

    @property
    def name(self) -> str:
        return "<stdin>" if self.path == STDIN else self.path.encode(errors="replace").decode()

    def is_table(self) -> bool:
        if not os.path.isfile(self.path):
            return False
        with self._open() as file:
            return bool(file.read(4) == b"PAR1")

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        """Whole lines, about `size` bytes at a time. Every chunk ends in LF."""
        rest, skipping, cut = bytearray(), False, 0
        for block in self._text(size):
            if not rest and block.endswith(b"\n") and len(block) <= MAX_LINE_BYTES:
                yield self._valid(block)
                continue
            first = block.find(b"\n")
            if not skipping:
                rest += block if first < 0 else block[:first]
                if len(rest) > MAX_LINE_BYTES:
                    del rest[MAX_LINE_BYTES:]
                    skipping, cut, self.is_verbatim = True, cut + 1, False
                    self.notes["long_lines"] = f"{cut} line(s) longer than {MAX_LINE_BYTES >> 20} MiB were cut"
            if first >= 0:
                last = block.rfind(b"\n") + 1
                yield self._valid(b"".join((rest, memoryview(block)[first:last])))
                rest, skipping = bytearray(block[last:]), False
        if rest.strip(b"\0"):
            self.ends_in_newline = rest.endswith(b"\r")
            yield self._valid(bytes(rest) + b"\n")

    def _valid(self, chunk: bytes) -> bytes:
        valid = chunk.replace(b"\0", b"") if b"\0" in chunk else chunk
        if not valid.isascii():  # a BOM in mid-file comes from `cat`, and a no-break space from a web page
            valid = valid.decode(errors="replace").replace("\ufeff", "").replace("\xa0", " ").encode()
        self.is_verbatim &= len(valid) == len(chunk)
        return valid

    def _open(self) -> AbstractContextManager[Any]:
        if self.path == STDIN:
            return nullcontext(sys.stdin.buffer)
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None

    def _text(self, size: int) -> Iterator[bytes]:
        blocks = self._blocks(size)
        head = b""
        while len(head) < 64 and (block := next(blocks, None)):
            head += block
        encoding = _utf16(head)
        self.is_verbatim &= not encoding and not head.startswith(codecs.BOM_UTF8)
        if encoding:
            decode = codecs.getincrementaldecoder(encoding)(errors="replace").decode
            yield decode(head).removeprefix("\ufeff").encode()
            yield from (decode(block).encode() for block in blocks)
        else:
            yield head.removeprefix(codecs.BOM_UTF8)
            yield from blocks

    def _blocks(self, size: int) -> Iterator[bytes]:
        with self._open() as file:
            if self.offset:
                file.seek(self.offset)
            magic = file.read(6)
            if magic.startswith((b"PK\x03\x04", b"PAR1")):
                what = "a zip archive; unpack it first" if magic.startswith(b"PK") else "a table; pass it by its path"
                raise InputError(f"{self.name} is {what}")
            opener = next((o for start, o in DECOMPRESSORS.items() if magic.startswith(start)), None)
            stream = _Rewound(magic, file, self.on_read)
            if opener is None:
                yield from iter(lambda: stream.read(size + stream.to_line_end(size)), b"")
                return
            self.is_verbatim = False
            # `read1` hands over what was decompressed before the damage, which `read` would drop.
            archive, pending = opener(stream), bytearray()
            try:
                while piece := archive.read1(min(size, 1 << 16)):
                    pending += piece
                    if len(pending) >= size:
                        yield bytes(pending)
                        pending.clear()
            except ARCHIVE_ERRORS as error:
                self.notes["truncated"] = f"the archive is cut or damaged and was read as far as it goes ({error})"
            yield bytes(pending)


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, file: Any, on_read: Callable[[int], None] | None) -> None:
        self.head, self.file, self.on_read = head, file, on_read

    def readable(self) -> bool:
        return True

    def to_line_end(self, ahead: int) -> int:
        """Bytes from that far ahead to the next line's start, if a file can tell. Such blocks need no copying."""
        if not self.file.seekable():
            return 0
        here = self.file.tell()
        self.file.seek(here - len(self.head) + ahead)
        rest = len(self.file.readline(4096))
        self.file.seek(here)
        return rest

    def read(self, size: int = -1) -> bytes:
        data, self.head = self.head[:size], self.head[size:]
        rest: bytes = self.file.read(size - len(data))
        data += rest
        if self.on_read:
            self.on_read(len(data))
        return data


def _utf16(head: bytes) -> str | None:
    even, odd = head[0:64:2], head[1:64:2]
    if head.startswith(codecs.BOM_UTF16_LE) or (odd and all(even) and not any(odd)):
        return "utf-16-le"
    if head.startswith(codecs.BOM_UTF16_BE) or (odd and all(odd) and not any(even)):
        return "utf-16-be"
    return None


def find_sources(paths: Iterable[StrPath]) -> list[Source]:
    """Each input once. A folder stands for the files below it that are not hidden."""
    found: dict[str, Source] = {}
    for path in (os.fspath(given) for given in paths):
        if path != STDIN and os.path.isdir(path):
            files = [
                str(file)
                for file in sorted(Path(path).rglob("*"))
                if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
            ]
            if not files:
                raise InputError(f"the folder {path} holds no files")
            for file in files:
                found.setdefault(os.path.realpath(file), Source(file, optional=True))
        else:
            found[os.path.realpath(path)] = Source(path)
    if not found:
        raise InputError("no log was given")
    return list(found.values())

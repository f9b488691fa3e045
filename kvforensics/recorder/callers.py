"""Who made a call: the source line, the stack, the request being handled, and whether the tree is evicting."""

import os
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple
from urllib.parse import quote

MAX_FRAMES = 48
OWN_FOLDER = os.path.dirname(__file__)
# Layers that only pass a call on. The line worth naming is above them.
PLUMBING_FILES = (
    "/allocator",
    "storage.py",
    "contextlib.py",
    "/plugins/",
    "rank_consensus",
    "memory_pool.py",
)
PLUMBING_FUNCTIONS = (
    "lock",
    "unlock",
    "free_kv_row",
    "free_kv_row_segments",
    "_apply_cache_action",
    "_apply_cache_actions",
)
# Above these, a local named `req` is left over from a loop.
CEILINGS = ("prepare_for_extend", "prepare_for_decode", "check_decode_mem", "event_loop")
OUTERMOST = "event_loop"  # every stack is the same above it
# Innermost first, each frame as two numbers: its code's id, and the offset of its instruction. Finding the line for an
# offset is left to the writer, which does it once for each stack.
Stack = tuple[int, ...]


class Caller(NamedTuple):
    rid: str | None
    site: str = "unknown"
    evicting: bool = False
    stack: Stack = ()

    @property
    def fields(self) -> str:
        return f" rid={token(self.rid)}" if self.rid is not None else ""


class _Code(NamedTuple):
    code: CodeType  # kept alive, so that its id is not reused
    file: str | None  # None for plumbing
    evicts: bool
    has_request: bool
    is_ceiling: bool
    is_outermost: bool
    is_ours: bool


@lru_cache(maxsize=4096)  # every step names every running request
def token(rid: object) -> str:
    """A request id is the client's own text. Percent-encode what could break a line or a field."""
    text = str(rid)
    if text.isascii() and text.isalnum():
        return text
    return quote(text, safe="", errors="replace").replace(".", "%2E") or "%"


_described: dict[int, _Code] = {}  # by id, since hashing a code object walks all of it


def _describe(code: CodeType) -> _Code:
    plumbing = code.co_name in PLUMBING_FUNCTIONS or any(part in code.co_filename for part in PLUMBING_FILES)
    _described[id(code)] = _Code(
        code,
        file=None if plumbing else quote(os.path.basename(code.co_filename)),
        evicts="evict" in code.co_name,
        has_request="req" in code.co_varnames + code.co_cellvars,
        is_ceiling=code.co_name.startswith(CEILINGS),
        is_outermost=code.co_name.startswith(OUTERMOST),
        is_ours=code.co_filename.startswith(OWN_FOLDER),
    )
    return _described[id(code)]


def caller() -> Caller:
    frame: FrameType | None = sys._getframe(1)
    rid, site, evicting, seeks_the_request = None, None, False, True
    stack: list[int] = []
    while frame is not None and len(stack) < 2 * MAX_FRAMES:
        code_id = id(frame.f_code)
        code = _described.get(code_id) or _describe(frame.f_code)
        if not code.is_ours:
            stack += (code_id, frame.f_lasti)
            if site is None and code.file:
                site = f"{code.file}:{frame.f_lineno}"
            if code.is_outermost:
                break
            if seeks_the_request and not code.is_ceiling:
                evicting = evicting or code.evicts
                if code.has_request:
                    rid = getattr(frame.f_locals.get("req"), "rid", None)
            seeks_the_request = seeks_the_request and rid is None and not code.is_ceiling
        frame = frame.f_back
    return Caller(rid, site or "unknown", evicting, tuple(stack))


def spell_stack(stack: Stack) -> str:
    """`file:line:function`, outermost first."""
    frames = (_spell_frame(_described[code].code, offset) for code, offset in zip(stack[::2], stack[1::2], strict=True))
    return ",".join(reversed(list(frames)))


def _spell_frame(code: CodeType, offset: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    # The start of a path may name a user.
    package, is_the_servers, inside = code.co_filename.rpartition("/srt/")
    file = f"{os.path.basename(package)}/srt/{inside}" if is_the_servers else os.path.basename(inside)
    return f"{quote(file, safe='/<>')}:{line or code.co_firstlineno}:{quote(code.co_name, safe='<>')}"

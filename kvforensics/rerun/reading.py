"""One file of inputs, as checked data. It may come from a stranger, so only what a table names gets through."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from types import UnionType
from typing import Any, NamedTuple, TypeVar

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.packed.inputs import MARK, VERSION
from kvforensics.parsers.text.chunks import read_chunks
from kvforensics.parsers.text.sources import Source

from ..recorder.inputs.messages import OF_A_TURN
from ..recorder.inputs.settings import ARGUMENTS, VARIABLES, is_plain
from . import scenario
from .scenario import FIRST_TOKEN, VOCABULARY, Input, Request, Tokens, Value, count, cut

Record = dict[str, Any]
T = TypeVar("T")

MAX_TOKENS = 1 << 24  # of a sequence
MAX_PASSES = 1 << 34
CONTROLS: dict[str, type[Input]] = {
    "abort": scenario.Abort,
    "open_session": scenario.OpenSession,
    "close_session": scenario.CloseSession,
    "pause": scenario.Pause,
    "continue": scenario.Continue,
    "flush": scenario.Flush,
    "expiry": scenario.Expiry,
}


class Unknown(NamedTuple):
    """A message that cannot be fed to a scheduler."""

    batch: int
    what: str


@dataclass
class RankInputs:
    name: str  # of the file
    rank: str
    server: str
    release: str
    started: float
    leads: bool
    family: str
    window: int | None
    arguments: dict[str, Value]
    variables: dict[str, Value]
    features: list[str]
    inputs: list[Input] = field(default_factory=list)
    unknown: list[Unknown] = field(default_factory=list)


def read_inputs(source: Source) -> RankInputs:
    lines = _whole_lines(source)
    number = 1
    try:
        reader = _Reader(_header(source.name, json.loads(next(lines, b""))))
        for line in lines:
            number += 1
            reader.take(json.loads(line))
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise InputError(f"{source.name}:{number} is not a line that the recorder writes") from None
    reader.result.inputs = sorted(reader.inputs.values(), key=lambda each: each.at)
    return reader.result


def _whole_lines(source: Source) -> Iterator[bytes]:
    """The last one may be cut, if its server was killed."""
    held = b""
    for line in (line for chunk in read_chunks(source) for line in chunk.splitlines() if line.strip()):
        if held:
            yield held
        held = line
    if source.ends_in_newline or (held.endswith(b"}") and held.count(b"{") == held.count(b"}")):
        yield held


def _typed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _below(value: Any, limit: int) -> int:
    if not 0 <= _typed(value, int) <= limit:
        raise ValueError
    return int(value)


def _allowed(values: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Value]:
    if not all(is_plain(values[name]) for name in names if name in values):
        raise ValueError
    return {name: values[name] for name in names if name in values}


def _header(name: str, header: Record) -> RankInputs:
    if _typed(header[MARK], int) != VERSION:
        raise InputError(f"{name} has inputs of version {header[MARK]}; upgrade kvforensics to rerun them")
    return RankInputs(
        name,
        rank=_typed(header["rank"], str),
        server=_typed(header["server"], str),
        release=_typed(header["release"], str),
        started=float(header["started"]),
        leads=bool(header.get("leads")),
        family=_typed(header["family"], str),
        window=_below(header["window"], MAX_TOKENS) if "window" in header else None,
        arguments=_allowed(header["arguments"], ARGUMENTS),
        variables=_allowed(header["variables"], VARIABLES),
        features=[_typed(feature, str) for feature in header["features"]],
    )


def _input(kind: type[Input], record: Record, **others: Any) -> Any:
    """With those of its simple fields that the record has."""
    simple: dict[str, Any] = {each.name: each.type for each in fields(kind) if isinstance(each.type, type | UnionType)}
    values: Record = {name: _typed(record[name], simple[name]) for name in simple if name in record}
    return kind(**values | others | {"at": _below(record["pass"], MAX_PASSES)})


class _Sequences:
    """Makes up tokens that share their prefixes as the recorded ones did."""

    def __init__(self) -> None:
        self._all: list[Tokens] = []
        self._branches: Counter[tuple[int | None, int]] = Counter()

    def add(self, record: Record) -> Tokens:
        like, length = record.get("like"), _below(record["length"], MAX_TOKENS)
        earlier = () if like is None else self._all[_below(like, len(self._all))]
        shared = _below(record["shared"], min(length, count(earlier)))
        tokens = cut(earlier, 0, shared)
        self._all.append(tokens + self.fresh(length - shared, like, shared))
        return self._all[-1]

    def fresh(self, length: int, like: int | None = None, shared: int = 0) -> Tokens:
        """A run that differs from all that go on from that place."""
        if not length:
            return ()
        self._branches[like, shared] += 1
        continued = FIRST_TOKEN - 1 if like is None else self._all[like][-1][0]
        token = FIRST_TOKEN + (continued - FIRST_TOKEN + self._branches[like, shared]) % (VOCABULARY - FIRST_TOKEN)
        return ((token, length),)


class _Reader:
    def __init__(self, result: RankInputs) -> None:
        self.result = result
        self.inputs: dict[int, Input] = {}  # by their places, which ascend with gaps
        self._last_place = self._last_queued = 0
        self._sequences = _Sequences()
        self._latest: dict[str, int] = {}  # by request id, its place among the inputs
        self._unqueued: dict[str, bool] = {}  # by request id, whether it waits for its grammar

    def take(self, record: Record) -> None:
        kind = record["type"]
        of_a_request = {"prompt": self._prompt, "output": self._output, "accepted": self._accepted}
        if kind in CONTROLS:
            self._append(_input(CONTROLS[kind], record))
        elif kind == "generate":
            self._generate(record)
        elif kind in of_a_request:
            # One that the scheduler made itself, such as a beam, has no message. Its tokens still count.
            tokens = () if kind == "accepted" else self._sequences.add(record)
            if (rid := record["rid"]) in self._latest:
                request = of_a_request[kind](_typed(self.inputs[self._latest[rid]], Request), record, tokens)
                self.inputs[self._latest[rid]] = request
        elif kind != "harmless":
            self.result.unknown.append(Unknown(_typed(record["batch"], int), _typed(record.get("what", kind), str)))

    def _append(self, each: Input) -> int:
        self._last_place += 1
        self.inputs[self._last_place] = each
        return self._last_place

    def _generate(self, record: Record) -> None:
        turn = record.pop("turn", None)
        if turn is not None:
            turn = {name: _typed(turn[name], str if name == "rid" else int) for name in OF_A_TURN if name in turn}
        request = _input(Request, record, prompt=((FIRST_TOKEN - 2, _below(record["length"], MAX_TOKENS)),), turn=turn)
        self._latest[request.rid] = self._append(request)
        self._unqueued[request.rid] = bool(record.get("has_a_grammar"))

    def _prompt(self, request: Request, record: Record, tokens: Tokens) -> Request:
        waits_for_its_grammar = self._unqueued.pop(request.rid, None)
        if waits_for_its_grammar is None:  # it is queued again
            return request
        if record.get("is_refused"):  # which has replaced its prompt
            tokens, request = request.prompt, replace(request, is_refused=True)
        elif request.turn is not None:  # the session adds its history
            tokens = cut(tokens, count(tokens) - count(request.prompt), count(tokens))
        # A stand-in has no grammar to compile, so it arrives in the pass in which the real one was ready.
        at = max(request.at, _below(record["pass"], MAX_PASSES) - 1) if waits_for_its_grammar else request.at
        place = self._latest[request.rid]
        if waits_for_its_grammar and (at > request.at or place < self._last_queued):  # behind all that overtook it
            self._latest[request.rid] = self._append(self.inputs.pop(place))
        self._last_queued = self._latest[request.rid]
        return replace(request, at=at, prompt=tokens, skips_the_tree=bool(record.get("skips_the_tree")))

    def _output(self, request: Request, record: Record, tokens: Tokens) -> Request:
        end = count(tokens)
        stop = _below(record["stop"], MAX_TOKENS) if "stop" in record else None
        return replace(request, output=cut(tokens, end - _below(record["generated"], end), end), stop=stop)

    def _accepted(self, request: Request, record: Record, _: Tokens) -> Request:
        lengths = tuple(_below(length, MAX_TOKENS) for length in record["lengths"])
        return replace(request, accepted=request.accepted + lengths)

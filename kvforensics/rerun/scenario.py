"""A server's settings and its inputs: all that a scheduler needs to do the same again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Value = bool | int | float | str
# Stand-in tokens, as runs of (token, how often). They share a prefix exactly as far as the real ones did.
Tokens = tuple[tuple[int, int], ...]
FIRST_TOKEN = 10  # those below are the model's own, and FILLER
FILLER = 9  # is generated beyond the known output
VOCABULARY = 1 << 18


@dataclass(frozen=True, kw_only=True)
class Server:
    family: Literal["dense", "window", "hybrid"] = "dense"
    window: int | None = None  # in tokens
    ranks: int = 1  # TP ranks of each stage
    arguments: Mapping[str, Value] = field(default_factory=dict)
    variables: Mapping[str, Value] = field(default_factory=dict)
    features: tuple[str, ...] = ()

    @property
    def speculates(self) -> bool:
        return "ngram_speculation" in self.features or "draft_model" in self.features

    @property
    def stages(self) -> int:
        return int(self.arguments.get("pp_size", 1))

    @property
    def microbatches(self) -> int:
        return self.stages + int(self.arguments.get("pp_async_batch_depth", 0))


@dataclass(frozen=True, kw_only=True)
class Input:
    at: int  # the pass of the event loop
    batch: int = field(default=0, compare=False, repr=False)  # how many the recording had by then


@dataclass(frozen=True, kw_only=True)
class Request(Input):
    rid: str
    prompt: Tokens
    output: Tokens = ()  # as far as it is known
    stop: int | None = None  # the model ends it with this many tokens
    accepted: tuple[int, ...] = ()  # with speculation, the tokens that each step gives
    max_new_tokens: int | None = None
    ignore_eos: bool = False
    priority: int | None = None
    namespace: str | None = None
    routing_key: str | None = None
    session_id: str | None = None
    turn: Mapping[str, Value] | None = None  # SGLang's `session_params`, less the id
    skips_the_tree: bool = False
    is_refused: bool = False  # as it is queued, for whatever reason
    logprobs_from: int | None = None  # its prompt is computed from this token on, even if it is cached


@dataclass(frozen=True, kw_only=True)
class Abort(Input):
    rid: str = ""
    abort_all: bool = False


@dataclass(frozen=True, kw_only=True)
class OpenSession(Input):
    session_id: str | None = None
    streaming: bool = False


@dataclass(frozen=True, kw_only=True)
class CloseSession(Input):
    session_id: str


@dataclass(frozen=True, kw_only=True)
class Pause(Input):
    mode: str


@dataclass(frozen=True, kw_only=True)
class Continue(Input):
    pass


@dataclass(frozen=True, kw_only=True)
class Flush(Input):
    timeout_s: int | float | None = None


@dataclass(frozen=True, kw_only=True)
class Expiry(Input):
    """By one rank's clock, a request has been `waiting` or `running` for too long, or a `session` is due to close."""

    timer: str
    of: str
    stage: int = 0
    rank: int = 0


@dataclass(frozen=True, kw_only=True)
class Scenario:
    server: Server
    inputs: Sequence[Input]  # in order
    until: int  # the pass after which the model ends every request

    @property
    def messages(self) -> int:
        return sum(not isinstance(each, Expiry) for each in self.inputs)

    def with_inputs(self, inputs: Sequence[Input]) -> "Scenario":
        """They begin at once, in the same microbatch."""
        idle = inputs[0].at - inputs[0].at % self.server.microbatches if inputs else 0
        moved = [replace(each, at=each.at - idle) for each in inputs]
        return replace(self, inputs=moved, until=self.until - idle)


def count(tokens: Tokens) -> int:
    return sum(times for _, times in tokens)


def cut(tokens: Tokens, start: int, end: int) -> Tokens:
    """As `[start:end]` of the tokens themselves."""
    runs, position = [], 0
    for token, times in tokens:
        if (kept := min(position + times, end) - max(position, start)) > 0:
            runs.append((token, kept))
        position += times
    return tuple(runs)


def spelt_out(tokens: Tokens) -> list[int]:
    return [token for token, times in tokens for _ in range(times)]

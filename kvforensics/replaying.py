"""Sets a replay up on this machine: the engine, its layout and the device."""

import time
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from kvforensics.parsers.errors import InputError
from kvforensics.replay.analysis import Case, open_cases
from kvforensics.replay.engine import Engine, Layout
from kvforensics.replay.engine.backends import Backend, SGLang
from kvforensics.replay.engine.failures import is_a_device_failure
from kvforensics.replay.engine.judge_faults import moments_of
from kvforensics.replay.engine.layout import choose_layout
from kvforensics.replay.engine.observe import RankRun
from kvforensics.replay.engine.reproduce import reproduce
from kvforensics.replay.findings import Analysis, Evidence
from kvforensics.replay.ownership.trail import trails
from kvforensics.replay.plain import plain

from .conclusion import conclude
from .devices import check_device, free_memory, peak_memory, run_on
from .when import locate

import torch  # isort: skip (after the engine, which silences a warning of its import)


@dataclass(frozen=True)
class Settings:
    device: str
    engine: str
    allocator: str | None
    page_size: int | None
    pool_size: int | None
    sglang_package: str


@dataclass(frozen=True, kw_only=True)
class Reproduction:
    engine: str
    engine_version: str | None
    device: str
    fallback: str | None = None  # why `auto` gave up the GPU for the CPU
    layout: Layout
    exact: bool  # from a recorded trace; otherwise the KV side is rebuilt from lengths with stand-in tokens
    reproduced: bool | None
    reason: str  # for `reproduced`
    confirmed: bool | None
    figures: int
    operations: int
    forced: int
    invented: int
    first_bad: Evidence | None
    shown: tuple[str, ...]
    ranks: tuple[RankRun, ...]
    bytes_needed: int
    peak_bytes: int  # of the device on CUDA, and of the whole process on CPU
    seconds: float


@dataclass(frozen=True)
class Replay:
    analysis: Analysis
    replay: Reproduction

    @property
    def exit_code(self) -> int:
        return self.analysis.exit_code

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return self.analysis.to_dict() | {"replay": plain(self.replay)}


def run(events: pl.DataFrame, settings: Settings, until: str | None, boot: int | str | None) -> Replay:
    if settings.engine not in ("torch", "sglang"):
        raise InputError(f"unknown engine {settings.engine!r}; choose from torch, sglang")
    check_device(settings.device)
    backend = SGLang(settings.sglang_package) if settings.engine == "sglang" else Backend()
    cases = open_cases(events, boot)
    case, last_rows = locate(events, cases, until) if until else (cases[0], None)
    if until and until.strip() == "first" and last_rows:
        last_rows = _on_to_where_it_shows(case, last_rows)
    if any(not trail.follows_tree for trail in trails(case.boot).values()):
        raise InputError(
            "the int8 checkpoint pool keeps slots in a second id space, which cannot be replayed; use `analyze`"
        )
    layout = choose_layout(case.boot, settings.allocator, settings.page_size, settings.pool_size)
    reproduction, fallback = run_on(
        settings.device, lambda device: _reproduce(case, last_rows, layout, device, backend)
    )
    return Replay(conclude(events, cases if case is cases[0] else [case]), replace(reproduction, fallback=fallback))


def _on_to_where_it_shows(case: Case, last_rows: dict[str, int]) -> dict[str, int]:
    """A slot may be lost long before the idle check that shows its request to be gone."""
    return {rank: max([row, *moments_of(case.boot, case.findings[0], rank)]) for rank, row in last_rows.items()}


def _reproduce(
    case: Case, last_rows: dict[str, int] | None, layout: Layout, device: torch.device, backend: Backend
) -> Reproduction:
    memory = free_memory(device)
    began = time.perf_counter()
    try:
        outcome = reproduce(case.boot, case.findings, lambda: Engine(layout, device, backend, memory), last_rows)
    except Exception as error:
        if isinstance(backend, SGLang) and not isinstance(error, InputError) and not is_a_device_failure(error):
            raise backend.failure(error) from error
        raise
    return Reproduction(
        engine=backend.name,
        engine_version=backend.version,
        device=str(device),
        layout=layout,
        exact=case.boot.traced,
        reproduced=outcome.reproduced,
        reason=outcome.reason,
        confirmed=outcome.confirmed,
        figures=sum(rank.figures for rank in outcome.ranks),
        operations=sum(rank.operations for rank in outcome.ranks),
        forced=sum(rank.forced for rank in outcome.ranks),
        invented=sum(rank.invented for rank in outcome.ranks),
        first_bad=outcome.first_bad,
        shown=tuple(outcome.shown),
        ranks=tuple(outcome.ranks),
        bytes_needed=layout.bytes_needed,
        peak_bytes=peak_memory(device),
        seconds=round(time.perf_counter() - began, 3),
    )

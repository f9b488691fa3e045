"""A recording as a scenario: which server and which of its ranks are rerun, and what cannot be exact."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.packed.inputs import SUFFIX
from kvforensics.parsers.packed.traces import PackedTrace, holds_inputs, is_packed
from kvforensics.parsers.text.bundles import opened
from kvforensics.parsers.text.sources import StrPath, find_sources
from kvforensics.replay.findings import Analysis
from kvforensics.replay.model.ranks import axes

from .. import api
from ..recorder import settings
from .reading import RankInputs, read_inputs
from .scenario import Expiry, Input, Scenario, Server

GRACE_PASSES = 512  # after the recording's end, before the model ends every request
FAMILIES = ("dense", "window", "hybrid")
# Beyond any real server's. A file with more would only fill the memory.
LIMITS = {
    "pp_size": 16,
    "pp_async_batch_depth": 16,
    "context_length": 1 << 24,
    "max_total_tokens": 1 << 27,
    "max_running_requests": 1 << 16,
    "max_mamba_cache_size": 1 << 20,
    "speculative_num_draft_tokens": 1 << 10,
    "speculative_num_steps": 1 << 10,
    "speculative_eagle_topk": 1 << 8,
}
WITHOUT_IT = "record the server without it, or use `kvforensics replay`"
REFUSED = {
    "embedding_model": "an embedding model",
    "encoder_decoder_model": "an encoder-decoder model",
    "dllm_algorithm": "diffusion decoding",
    "enable_lmcache": "LMCache",
    "enable_hisparse": "--enable-hisparse",
    "enable_unified_cache_external_linker": "an external cache linker",
    "enable_unified_memory": "--enable-unified-memory",
    "enable_pdmux": "--enable-pdmux",
    "radix_cache_backend": "--radix-cache-backend",
    "fork": "the fork's scheduler",
}
# By a feature or an argument
APPROXIMATED = {
    "draft_model": "n-gram speculation stands in for the draft model",
    "enable_lora": "LoRA's limits on a batch are left out",
    "enable_dynamic_chunking": "chunks have a fixed size",
    "enable_dp_attention": "one DP replica runs alone",
    "enable_deterministic_inference": "chunks are not aligned as for deterministic inference",
    "strip_thinking_cache": "reasoning tokens stay in the cache",
    "hicache_storage_backend": "an empty folder stands in for HiCache's storage",
    "enable_hierarchical_cache": "copies to and from the host take no time",
    "enable_prefill_delayer": "the prefill delayer reads the rerun's own clock",
    "disaggregation_mode": "transfers between prefill and decode take no time",
}

Place = tuple[int, int]  # a stage, and a TP rank of the rerun


@dataclass(frozen=True)
class Recorded:
    analysis: Analysis
    scenario: Scenario
    traces: dict[Place, PackedTrace]  # of the ranks that are rerun
    release: str
    caveats: list[str]
    exact_until: int | None = None  # the batch after which a message came that cannot be rerun


@contextmanager
def open_recording(path: StrPath) -> Iterator[Recorded]:
    with ExitStack() as stack:
        files, traces = _read_folder(path, stack)
        if not files:
            raise InputError(f"{path} has no {SUFFIX} file of inputs; record the server with `kvforensics record`")
        analysis = api.analyze(path)
        ranks = _ranks_to_rerun(files, analysis)
        leader = ranks[0, 0]
        if missing := [each.name for each in ranks.values() if _trace_name(each) not in traces]:
            raise InputError(f"the trace beside {missing[0]} is missing; a rerun is compared with it")
        own_traces = {place: traces[_trace_name(each)] for place, each in ranks.items()}
        server = _server(leader, ranks=len({rank for _, rank in ranks}))
        inputs = sorted(_inputs_of(ranks), key=lambda each: each.at)
        scenario = Scenario(server=server, inputs=inputs, until=_horizon(inputs, own_traces[0, 0], server))
        exact_until = next((unknown.batch for unknown in leader.unknown), None)
        yield Recorded(analysis, scenario, own_traces, leader.release, list(_caveats(leader)), exact_until)


def _read_folder(path: StrPath, stack: ExitStack) -> tuple[list[RankInputs], dict[str, PackedTrace]]:
    """The traces are by their names, and stay open as long as the stack."""
    files, traces = [], {}
    for file in (file for source in find_sources([path]) for file in opened(source)):
        if is_packed(file):
            traces[_stem(file.name, settings.SUFFIX)] = stack.enter_context(closing(PackedTrace(file)))
        elif holds_inputs(file):
            files.append(read_inputs(file))
    return files, traces


def traces_by_place(folder: StrPath, stack: ExitStack) -> dict[Place, PackedTrace]:
    """Of a rerun's own recording."""
    traces = _read_folder(folder, stack)[1].values()
    return {(axes(each.rank).get("PP", 0), axes(each.rank).get("TP", 0)): each for each in traces}


def _stem(name: str, suffix: str) -> str:
    return name.rpartition(suffix)[0]


def _trace_name(inputs: RankInputs) -> str:
    return _stem(inputs.name, SUFFIX)


def _ranks_to_rerun(files: list[RankInputs], analysis: Analysis) -> dict[Place, RankInputs]:
    """Of the replica with the first finding, or else the latest: each stage's first rank, and one that differs."""
    first = analysis.findings[0] if analysis.findings else None
    cited = {_stem(line.file, settings.SUFFIX) for line in first.evidence} if first else set()
    at_fault = analysis.crash.origin if analysis.crash else ()
    anchor = max(files, key=lambda each: (_trace_name(each) in cited, each.rank in at_fault, each.started))
    group = _group_of(anchor, files)
    leader = next((each for each in group if each.leads), None)
    if leader is None:
        raise InputError("the inputs of the server's first rank are missing; add the files of its first node")
    wanted = [axes(leader.rank).get("TP")]
    if first and (other := _dissenter(first.groups or (first.ranks,), group, leader)) is not None:
        wanted.append(other)
    ranks: dict[Place, RankInputs] = {}
    for each in group:
        if axes(each.rank).get("TP") in wanted:
            ranks.setdefault((axes(each.rank).get("PP", 0), wanted.index(axes(each.rank).get("TP"))), each)
    return ranks


def _group_of(anchor: RankInputs, files: list[RankInputs]) -> list[RankInputs]:
    """Each rank's file of the same start."""
    alike = (each for each in files if (each.server, _replica(each)) == (anchor.server, _replica(anchor)))
    nearest_last = sorted(alike, key=lambda each: abs(each.started - anchor.started), reverse=True)
    return sorted({each.rank: each for each in nearest_last}.values(), key=lambda each: each.rank)


def _replica(inputs: RankInputs) -> int | None:
    return axes(inputs.rank).get("DP")


def _dissenter(camps: tuple[tuple[str, ...], ...], group: list[RankInputs], leader: RankInputs) -> int | None:
    """A TP rank that the finding sets apart from the first of its stage."""
    first = axes(leader.rank).get("TP")
    camp_of = {rank: number for number, camp in enumerate(camps) for rank in camp}
    firsts = {axes(each.rank).get("PP"): each.rank for each in group if axes(each.rank).get("TP") == first}
    apart = (each for each in group if camp_of.get(each.rank) != camp_of.get(firsts.get(axes(each.rank).get("PP"), "")))
    return next((axes(each.rank).get("TP") for each in apart), None)


def _inputs_of(ranks: dict[Place, RankInputs]) -> Iterator[Input]:
    for (stage, rank), file in ranks.items():
        for each in file.inputs:
            yield replace(each, stage=stage, rank=rank) if isinstance(each, Expiry) else each


def _server(leader: RankInputs, ranks: int) -> Server:
    if refused := [REFUSED[name] for name in leader.features if name in REFUSED]:
        raise InputError(f"a server with {refused[0]} cannot be rerun; {WITHOUT_IT}")
    if leader.family not in FAMILIES:
        raise InputError("there is no stand-in for this server's kind of model; use `kvforensics replay`")
    for name, most in LIMITS.items():
        value = leader.arguments.get(name, 1)
        if not (isinstance(value, int) and 0 <= value <= most):
            raise InputError(f"{leader.name} has a {name} that cannot be rerun; the most is {most:,}")
    return Server(
        family=cast(Any, leader.family),
        window=leader.window,
        ranks=ranks,
        arguments=leader.arguments,
        variables=leader.variables,
        features=tuple(leader.features),
    )


def _horizon(inputs: list[Input], trace: PackedTrace, server: Server) -> int:
    """A pass by which the rerun has had as many batches as the recording."""
    last = inputs[-1] if inputs else Input(at=0)
    batches_after = max(trace.blocks[-1].header.n - last.batch, 0) if trace.blocks else 0
    return last.at + batches_after * server.microbatches + GRACE_PASSES


def _caveats(leader: RankInputs) -> Iterator[str]:
    for unknown in leader.unknown[:1]:
        yield f"it may not be exact after batch {unknown.batch:,}, where {unknown.what} came in"
    yield from (caveat for name, caveat in APPROXIMATED.items() if name in (*leader.features, *leader.arguments))

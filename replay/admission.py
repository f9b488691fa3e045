"""Explains a failed allocation with the arithmetic of admission: pages, revived prefixes and lookahead."""

from dataclasses import dataclass, replace

import polars as pl

from kvforensics.replay.findings import PROVEN, SUSPECTED, Crash
from kvforensics.replay.names import axes, counted
from kvforensics.replay.splits import members
from kvforensics.replay.timeline import HEALTHY_LAG, Boot, Event, Tally, seconds

NO_FIGURES = "The log lacks the figures to say why; `kvforensics record` keeps them for every batch."


def new_pages(held: int, new: int, page_size: int, lookahead: int = 0) -> int:
    """Pages to draw for `new` tokens after `held`. New tokens and lookahead first fill the open last page."""
    return -(-(held + new + lookahead) // page_size) + (-held // page_size)


@dataclass(frozen=True)
class Shortage:
    phase: str | None
    need: int
    room: int  # free and evictable
    free: int | None


def explain_exhaustion(boot: Boot, crash: Crash, tally: Tally) -> Crash:
    failure = boot.event(crash.row)
    if failure["pool"] != "kv":
        leaked = any(f.pool == failure["pool"] and f.kind in ("leak", "lock_leak") for f in tally.findings)
        why = (
            "It had leaked, so a bigger pool only delays this."
            if leaked
            else f"A leak would look the same. {NO_FIGURES}"
        )
        return replace(crash, explanation=f"The {failure['pool']} pool ran out. {why}")
    shortage = _figures(boot, failure)
    why = _why(boot, failure, shortage, crash, tally) if shortage else NO_FIGURES
    return replace(crash, explanation=f"The KV pool could not supply an allocation. {why}")


def _figures(boot: Boot, failure: Event) -> Shortage | None:
    own = [e for e in boot.of("alloc_need", "alloc_have") if e["row"] > failure["row"] and e["rank"] == failure["rank"]]
    need = next((e["tokens"] for e in own if e["kind"] == "alloc_need"), None)
    rows = [e for e in own[:4] if e["kind"] == "alloc_have"]
    have = min((e for e in rows if e["tokens"] is not None), key=lambda e: e["tokens"], default=None)
    if need is None or have is None:
        return None
    evictable = next((e["evictable"] for e in (have, *rows) if e["evictable"] is not None), None)
    return Shortage(failure["name"], need, have["tokens"], None if evictable is None else have["tokens"] - evictable)


def _why(boot: Boot, failure: Event, shortage: Shortage, crash: Crash, tally: Tally) -> str:
    need, room, free, page = shortage.need, shortage.room, shortage.free, boot.settings["page_size"]
    sizes = f"{counted(need, 'token')} were wanted and {room:,} were free or evictable"
    batch = _admitted(boot, failure, need) if shortage.phase == "Prefill" and failure["rank"] else None
    exact = batch is not None and batch["kind"] == "extent"
    if batch and exact:
        pages = sum(new_pages(m.start or 0, m.rows or 0, page or 1) for m in members(batch))
    else:
        # Each request of a decode step may stand at a page boundary, and needs room for its draft tokens.
        lookahead = max((boot.settings["lookahead"] or 1) - 1, 0)
        requests = -(-need // (lookahead + 1))
        each = new_pages(0, 1, page or 1, lookahead)
        pages = requests * each if shortage.phase == "Decode" else new_pages(0, need, page or 1)
    too_big = need > room or pages * (page or 1) > room
    if too_big and batch:
        revived = batch["prefix"] if not exact else sum(m.start or 0 for m in members(batch))
        locked = f" Its {revived:,} cached tokens were locked for it, and so no longer evictable." if revived else ""
        summary = f"A batch was admitted that needs {counted(pages, 'page')} of {page or 1}; {sizes}.{locked}"
        # Without each request's prefix, open last pages may hold part of what is wanted.
        sure = exact or need - batch["bs"] * ((page or 1) - 1) > room
        tally.findings.append(
            boot.finding(
                "over_admission",
                batch["row"],
                summary,
                [("admitted", batch["row"]), ("failed", failure["row"])],
                ranks=tuple(r for r in crash.origin if r in boot.group_of(failure["rank"]).ranks),
                pool="kv",
                amount=max(need, pages * (page or 1)) - room,
                rids=tuple(m.rid for m in members(batch)),
                certainty=PROVEN if sure else SUSPECTED,
                blind_spot=None
                if sure
                else "The batch line lacks each request's prefix; `kvforensics record` has them.",
            )
        )
        return summary
    if need > room:
        unknown = " The batch's own line is missing, so over-admission cannot be checked." * (
            shortage.phase == "Prefill"
        )
        return f"The pool is full: {sizes}.{unknown}"
    if too_big and page:
        return f"Page rounding, not a leak: {sizes}. That is {room // page:,} pages of {page} for up to {pages:,}."
    if free is not None and free < max(need, pages * (page or 1)):
        return f"Eviction freed too little: {sizes}, but only {free:,} were free afterwards."
    lacking = "the page size" if page is None else "the split into free and evictable"
    return (
        f"It is not full: {sizes}. Either page rounding (each request may need a whole page) or eviction that freed "
        f"too little; the log lacks {lacking}."
    )


def _admitted(boot: Boot, failure: Event, need: int) -> Event | None:
    """The line of the batch whose allocation failed, if the rank printed it before allocating."""
    lines = boot.select(["extent", "prefill", "decode", "admit"], "row", "rank", "kind")
    # In stock SGLang the first rank of a stage prints for all of it.
    stage = (r for r in boot.group_of(failure["rank"]).ranks if axes(r).get("PP") == axes(failure["rank"]).get("PP"))
    printer = failure["rank"] if failure["rank"] in lines["rank"] else next(stage)
    own = lines.filter(pl.col("row") < failure["row"], rank=printer)
    for kind in ("extent", "prefill"):
        if len(rows := own.filter(kind=kind)["row"]):
            batch, page = boot.event(rows[-1]), boot.settings["page_size"] or 1
            width = batch["width"] if kind == "prefill" else sum(m.rows or 0 for m in members(batch))
            # Late releases print the line after the forward pass, with its throughput.
            ran = (
                "input throughput" in batch["text"] or (own.filter(pl.col("row") > rows[-1])["kind"] != "prefill").any()
            )
            stale = seconds(batch["time"], failure["time"]) > HEALTHY_LAG
            # Batch lines round each request up to pages.
            if not (ran or stale) and 0 <= width - need <= (batch["bs"] or 0) * (page - 1):
                return batch
    return None

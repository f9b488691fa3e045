"""Writes a shrunk log's operations as a test that fails for the reason found."""

from collections.abc import Callable

from kvforensics.parsers.errors import InputError
from kvforensics.replay.engine import Engine
from kvforensics.replay.names import spell_ranks
from kvforensics.replay.ops import Do, Op
from kvforensics.replay.script import choose_layout, script, split_batches
from kvforensics.shrinking import Shrunk

# Text from the log reaches the test only through `repr`.
CALLS: dict[Do, Callable[[Op], str]] = {
    Do.DRAW: lambda op: f"draw({op.pool!r}, {op.rid!r}, {list(op.ids)})",
    Do.RELEASE: lambda op: f"release({op.pool!r}, {op.rid!r}, {list(op.ids)})",
    Do.INSERT: lambda op: f"insert({op.rid!r}, key={list(op.key)}, ids={list(op.ids)}{', unseen=True' * op.invented})",
    Do.ANCHOR: lambda op: f"anchor({op.rid!r}, slot={op.ids[0]}, key={list(op.key)})",
    Do.LOCK: lambda op: f"lock({op.rid!r}, key={list(op.key)})",
    Do.UNLOCK: lambda op: f"unlock({op.rid!r}, key={list(op.key)})",
    Do.EVICT: lambda op: f"evict_state({op.ids[0]})" if op.ids else f"evict(key={list(op.key)}, count={op.pages})",
    Do.COPY: lambda op: f"copy({op.rid!r}, slot={op.ids[0]})",
    Do.FINISH: lambda op: f"finish({op.rid!r})",
    Do.RESET: lambda _: "reset()",
}
TEMPLATE = '''"""Written by `kvforensics shrink`. It fails while these operations break the invariant.

To run it on SGLang's own classes, pass `backend=SGLang()` from kvforensics.replay.engine.backends.
"""

from kvforensics.replay.engine import Engine, Layout


def test_no_{kind}_on_{ranks}() -> None:
    engine = Engine({layout!r})
{body}
'''


def regression_test(shrunk: Shrunk) -> str:
    boot, finding = shrunk.case.boot, shrunk.case.findings[0]
    layout = choose_layout(shrunk.original.boot, None, None, None)
    engine = Engine(layout)
    batches = split_batches(boot, finding)
    if finding.groups and len(batches) > 1 and finding.detail != "microbatch":
        ours, theirs = (batches[camp[0]] for camp in finding.groups[:2])
        fails = not engine.batch(ours).equal(engine.batch(theirs))
        body = [
            f"sent = engine.batch({ours!r})  # {finding.groups[0][0].partition(' @')[0]}: (request, start, rows)",
            f"expected = engine.batch({theirs!r})  # {finding.groups[1][0].partition(' @')[0]}",
            "assert sent.shape == expected.shape",
            "assert sent.equal(expected)",
        ]
    else:
        rank = finding.ranks[0] if finding.ranks else ""
        ops = [
            op
            for op in script(shrunk.case, rank, layout).ops
            if op.do in CALLS and op.row <= finding.anchors.get(rank, -1)
        ]
        ops = [op for op in ops if boot.traced or op.pool == "mamba"]  # the trail's KV side is invented
        engine.apply(ops)
        fails = bool(engine.audit().faults)
        notes = ("not logged" if op.invented else f"line {boot.events['line'][op.row]}" for op in ops)
        body = [f"engine.{CALLS[op.do](op)}  # {note}" for op, note in zip(ops, notes, strict=True)]
        body.append("assert engine.audit().faults == []")
    if not fails:
        raise InputError(
            f"the log shows this {finding.kind} but not the operations behind it, so no test can replay it"
        )
    ranks = "".join(c if c.isascii() and c.isalnum() else "_" for c in spell_ranks(finding.ranks[:1]).lower())
    return TEMPLATE.format(
        kind=finding.kind, ranks=ranks, layout=layout, body="\n".join(f"    {line}" for line in body)
    )

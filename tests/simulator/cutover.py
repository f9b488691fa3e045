"""A phase flip: retract the residents, drop the tree, rebind the pools, queue everything again."""

from .config import health_probe
from .emitter import Crash
from .idle import reset_pool

REQUEST_ROWS = 16


def cut_over(rank):
    out = rank.out
    direction, phase = ("pp_to_tp", "tp") if rank.pipelined else ("tp_to_pp", "pp")
    census(rank, "at-arm", direction)
    residents = [req for req in rank.requests.values() if req.has_row]
    keeps = residents and rank.trips("residents", residents, [slot for req in residents for slot in req.slots])
    retracted = [] if keeps else residents
    for req in [] if keeps else list(rank.requests.values()):
        if req.has_row and req.node.depth and req.node.slot and rank.trips("unlock", [req], [req.node.slot]):
            req.node.locks += 1
        rank.release(req, insert=req.has_row and rank.tick.coin < 0.5)
    returned = drop_tree(rank, reclaims=bool(keeps) or not any(node.locks for node in rank.tree.on_device()))
    out.compare("residents", len(retracted))
    out.say(
        f"PHASE-FLIP RESIDENTS RELEASED for {direction}: {len(retracted)} request(s) retracted, {len(retracted)} live "
        f"reference(s) retired, and the prefix tree dropped returning {returned} row(s) to the allocator, in order."
    )
    census(rank, "pre-cutover", direction)
    if keeps:
        out.signs.add("failure")
        raise Crash(
            f"ReqPoolRebindRefused: #1040 REQ-POOL {len(residents)} of {REQUEST_ROWS} rows are still held in the "
            f"OUTGOING request pool at the cutover (free={REQUEST_ROWS - len(residents)}, "
            f"rows={list(range(len(residents)))}, rids={[req.rid for req in residents]}, unnamed=0). No rebind."
        )
    reset_pool(rank)
    epoch, size = out.count("cutover"), rank.config.ranks
    rank.pipelined = phase == "pp"
    out.say(
        f"#1040 REQ-POOL REBOUND to the '{phase}' request pool (binding={epoch}, rows={REQUEST_ROWS}, "
        f"outgoing free={REQUEST_ROWS}/{REQUEST_ROWS}, escapees=0 rids=[])"
    )
    out.say(f"PHASE-FLIP CUTOVER SUB-STEPS {direction} total=70.0 ms | drain=45.0, rebind=25.0")
    tp, pp = (1, size) if rank.pipelined else (size, 1)
    out.say(f"PHASE-FLIP cutover complete: active stack {phase}, ps tp={tp} pp={pp}")
    census(rank, "post-cutover", direction)
    out.say(f"PHASE-FLIP DONE {direction} (epoch {epoch}) in 700.0 ms: 0 live slots, 0 moved")
    readmit(rank, retracted, epoch)


def census(rank, moment, direction):
    residents = [req for req in rank.requests.values() if req.has_row]
    size, cached = rank.config.kv_size, rank.tree.tokens()
    unaccounted = rank.lost_tokens + sum(req.done - req.node.depth for req in residents)
    free = size - cached - unaccounted
    rank.out.say(
        f"PHASE-FLIP POOL CENSUS {moment} {direction}: size={size} free={free} cached={cached} available={free} "
        f"cur_slot_reqs={len(residents)} resident_reqs={len(residents)} resident_slots={[0] if residents else []} "
        f"unaccounted={unaccounted} {list(range(1, min(unaccounted, 12) + 1))}"
    )


def drop_tree(rank, reclaims):
    """Evict what is unlocked and report the rest. Returns the KV rows evicted."""
    tree, out, nodes = rank.tree, rank.out, rank.tree.on_device()
    if nodes and reclaims and rank.config.host_cache and rank.tick.coin > 0.6:
        nodes[0].locks += 1  # a backup still in flight: harmless residue that the reclaim collects
    stale = nodes and not any(node.locks for node in nodes) and rank.trips("drop", (), [node.slot for node in nodes])
    locked, held = tree.tokens(locked=True), sum(node.locks > 0 for node in nodes)
    evicted = tree.tokens() - locked
    for node in nodes:
        if not node.locks:
            rank.pool.release(node.slot)
    if locked:
        out.say(
            f"PHASE-FLIP #938 PROTECTED RESIDUE AT DROP: {locked} row(s) still locked after a drop that evicted "
            f"{evicted}; the reclaim decides their fate."
        )
    else:
        out.say(f"PHASE-FLIP #938 protected residue at drop: 0 row(s) (evicted {evicted}). Nothing was locked.")
    out.say(
        f"PHASE-FLIP #1050 CUTOVER ROW RECLAIM: reclaimed={reclaims} full_rows={locked * reclaims} "
        f"mamba_slots={held * reclaims} (tree still held full={locked} mamba={held}, already_free=0) reason='' "
        "-- rows are lost only where this says reclaimed=False",
        sign=None if reclaims else "failure",
    )
    rank.lost_tokens += 0 if reclaims else locked
    if not stale:
        tree.clear()
    return evicted


def readmit(rank, retracted, epoch):
    rank.queue = [req for req in rank.queue if req not in retracted]
    rank.running, rank.chunked, rank.pool_full = [], None, False
    for req in retracted:
        rank.requeue(req, "readmit_seam_residents")
    if rank.armed == "intake":
        probe = rank.enqueue(health_probe(rank.tick.coin))
        probe.ready = rank.tick.number + 3 + int(40 * rank.tick.coin)  # its prefetch delays the split
        rank.trips("intake", [probe])
    for req in rank.queue:
        rank.out.compare("readmit", req.rid[:8])
        rank.out.say(
            f"#969C READMIT-PREFETCH n={rank.out.count('readmit')} rid={req.rid[:8]} "
            f"population={'retract' if req in retracted else 'queue'} verdict=issued generation={epoch} "
            f"pool_id={139000 + 64 * rank.index} available_before={rank.config.kv_size} last_host_node=NoneType "
            f"host_hit=0 prefix_len=0 storage_hit=0 readmit_epoch={epoch}"
        )

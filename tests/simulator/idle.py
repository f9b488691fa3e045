"""What a rank does with nothing to run: check its ledger, and flush when asked."""

from collections import Counter

from .emitter import Crash


def reset_pool(rank):
    rank.out.say("Reset HybridReqToTokenPool")
    rank.pool.clear()


def flush(rank):
    speaks = rank.pipelined or not rank.index
    if rank.requests:
        rank.out.say(
            f"Cache not flushed because there are pending requests. #queue-req: {len(rank.queue)}, "
            f"#running-req: {len(rank.running)}"
        )
        return
    rank.out.count("flush")
    rank.tree.clear()
    rank.lost_tokens = 0
    reset_pool(rank)
    if speaks:
        rank.out.say("Cache flushed successfully!")


def check_ledger(rank):
    """Silent when both pools add up."""
    config, free, nodes = rank.config, rank.pool.free, rank.tree.on_device()
    duplicates = sorted(slot for slot, count in Counter(free).items() if count > 1)
    mamba_fails = len(free) + len(nodes) != config.slots or duplicates
    if not mamba_fails and not rank.lost_tokens:
        return
    late, cached = config.build == "late", rank.tree.tokens()
    available = config.kv_size - cached - rank.lost_tokens
    rest = "withheld=0" if late else "protected=0, session_held=0, uncached=0"
    message = (
        f"pool memory leak detected! [full] total={config.kv_size}, available={available}, evictable={cached}, {rest}\n"
        f"[mamba] total={config.slots}, available={len(free)}, evictable={len(nodes)}, {rest}"
    )
    if late:
        message += double_ownership(config.slots, free, nodes, duplicates)
    if mamba_fails:
        leaked = set(range(1, config.slots + 1)) - {*free, *(node.slot for node in nodes)}
        message += f", leaked_full_pages=None, leaked_mamba_pages={leaked or None}"
        if leaked and late:
            owners = "; ".join(leak_entry(rank, slot) for slot in sorted(leaked))
            message += f", mamba_leak_owners=[{owners}], alloc_group_open=False"
    n = rank.out.count("failed_check")
    if n % 1000 != 1:
        return
    census = " | ".join(
        f"{name}: tracked_evictable={count} recomputed_evictable={count} tracked_protected=0 recomputed_protected=0"
        for name, count in (("FULL", cached), ("MAMBA", len(nodes)))
    )
    rank.out.say(f"TREE CENSUS nodes={len(rank.tree.nodes) + 1} | {census} | held=[]", sign="ledger")
    if config.strict or not late:
        raise Crash(f"ValueError: {message}")
    rank.out.say(
        f"PDFLIP-POOL-LEAK WARN n={n} overshoot_pages={-rank.lost_tokens:+} (overshoot_tokens={-rank.lost_tokens:+}, "
        f"page_size=1) free={available} evictable={cached} protected=0 session_held=0 uncached=0 withheld=0 "
        f"total={config.kv_size} (serving goes on) | {message}"
    )


def double_ownership(total, free, nodes, duplicates):
    both, used = len({node.slot for node in nodes} & set(free)), total - len(free) - len(nodes)
    text = ", double_owned_src=census"
    if both or duplicates:
        text = (
            f", double_owned_src=live, free_list_duplicates={len(free) - len(set(free))}, "
            f"duplicate_slot_ids={duplicates or None}, free_and_cached={both}"
        )
    if used < 0:
        text += (
            f", #924 MAMBA SLOT ALIASING: mamba_num_used={used} (pool_size={total} - available={len(free)} - "
            f"evictable={len(nodes)} - withheld=0), allocator_size={total}. Some slot is counted twice."
        )
    return text


def leak_entry(rank, slot):
    kind, seq = rank.pool.last[slot] if rank.config.trail else (None, None)
    return f"slot={slot} slot_used=True last_event={kind}@seq{seq} releaser=none-recorded"

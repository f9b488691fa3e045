"""Lines of stock SGLang, 0.1 to 1.0, and the fork's variants of them."""

from kvforensics.parsers.formats import Format, keys

NUMBER = r"=(-?\d+)"
ROW_END = r"(?:=0|[}\])]|None|False|True)$"  # no longer value starts like these
FLOATS = {"fractional": r"(?:available|total)\w*=-?\d+(\.\d)"}
HEADLINE = r"(?:token_to_kv_pool_allocator memory|KV cache pool) leak detected! ?"
BUSY = r"\[Mem Check \(BUSY\)\] |(?:Full|SWA) Pool Mem Leak Detected! "
WARN = r"PDFLIP-(?:REQ-)?POOL-LEAK WARN [^|]*\| "
TORCH_RANK = r"(?:\[E[^\]]*\] )?\[(?:PG [^\]]*)?Rank \d+\] "
# `site` says why a row was printed. A row without one takes it from its record.
SITE = {"site": r"(leak detected|Leak Detected|BUSY)"}
USAGE = keys(
    usage="(?:full )?token usage", swa_usage="swa token usage", mamba_usage="mamba usage", running="running-req",
    queued="queue-req", name="phase",
) | {"fwd_ct": r"batch \[(\d+)\]"}  # fmt: skip


def _named_terms(pool: str, total: str) -> dict[str, str]:
    """The terms of the messages that put the pool's name into each key."""
    return {
        "total": total + NUMBER,
        "available": rf"{pool}_available_size{NUMBER}",
        "evictable": rf"{pool}_evictable_size{NUMBER}",
        "protected": rf"{pool}_protected(?:_size\(\))?{NUMBER}",
        "session_held": rf"session_held_{pool}{NUMBER}",
    } | SITE


# fmt: off
BOOT = (
    Format("server_args", "server_args=", "server_args=ServerArgs(page_size=1, node_rank=0)",
           {"page_size": r"\bpage_size'?(?:=|: )(\d+)", "index": r"\bnode_rank'?(?:=|: )(\d+)",
            "name": r"\bdisaggregation_mode'?(?:=|: )'?(prefill|decode)",
            "ok": r"\benable_hierarchical_cache'?(?:=|: )(True|False)",
            "count": r"\bspeculative_num_draft_tokens'?(?:=|: )(\d+)"}, whole=""),
    Format("pool_size", r"(?:\w+ )?KV Cache (?:is allocated|VA upper bound|skipped)",
           "KV Cache is allocated. dtype: torch.bfloat16, #tokens: 640, K size: 0.00 GB", keys(total="tokens"),
           constants={"pool": "kv"}),
    Format("pool_size", "Mamba Cache is allocated", "Mamba Cache is allocated. max_mamba_cache_size: 16, conv_state",
           keys(total="max_mamba_cache_size"), constants={"pool": "mamba"}),
    Format("pool_size", "Use sliding window memory pool|SWAKVPool mem usage",
           "Use sliding window memory pool. full_layer_tokens=9000, swa_layer_tokens=900",
           keys(total="(?:swa_layer_tokens|swa size)"), constants={"pool": "swa"}),
    Format("pool_size", "max_total_num_tokens=", "max_total_num_tokens=640, max_running_requests=6, context_len=512",
           keys(total="max_total_num_tokens", running="max_running_requests"), "total",
           {"pool": "kv", "name": "final"}),
    Format("pool_sizing", "KV pool sizing:", "KV pool sizing: cell_size=3264, page_size=64 -> max_total_num_tokens=9",
           keys("page_size")),
    Format("tree_cache", "Tree cache initialized", "Tree cache initialized: source=default impl=RadixCache",
           keys(name="impl")),
    Format("elision", r"(?:\.{3,6}|…|--|\[\.\.\.\]|\(\.\.\.\)|[\[<]snip[\]>]"
           r"|(?:\.\.\.|[\[(<])[\[(\w,. ]{0,40}(?:omitted|snipped|truncated|more lines)[\])>. ]*) *$",
           "...", bare=True),
    Format("kvcached", r"\[kvcached\]|\s*File \"[^\"]*/kvcached/", "[kvcached][INFO] Init C++ KVCacheManager",
           bare=True),
)

SERVING = (
    Format("prefill", r"Prefill batch(?:[.,(]| \[| phase=)",
           "Prefill batch, #new-seq: 4, #new-token: 38, #cached-token: 200, token usage: 0.44, #running-req: 0",
           USAGE | keys(bs="new-seq", width="new-token", prefix="cached-token"), "bs width prefix",
           whole="#queue-req"),
    Format("prefill", r"new fill batch\.", "new fill batch. #seq: 1. #cached_token: 0. #new_token: 7. #running_req: 0.",
           keys(bs="seq", width="new_token", prefix="cached_token", running="running_req"), "bs width prefix"),
    Format("decode", r"Decode batch(?:[.,]| \[| phase=)|#running-req: ",
           "Decode batch, #running-req: 4, #token: 119, token usage: 0.46, #queue-req: 0",
           USAGE | {"tokens": r"#(?:full )?token: (-?\d+)"} | keys(mamba_used="mamba num"), "running",
           whole="#queue-req"),
    Format("retraction", r"[Dd]ecode out of memory happened|KV cache pool is full\. Retract|Testing retraction",
           "KV cache pool is full. Retract requests. #retracted_reqs: 1, #new_tokens_gained: 64",
           keys(count="retracted_reqs", tokens="new_tokens_gained"), "count"),
    Format("flush", "Cache flushed successfully", "Cache flushed successfully!", whole=""),
    Format("flush_refused", "Cache not flushed",
           "Cache not flushed because there are pending requests. #queue-req: 0, #running-req: 1",
           keys(queued="queue-req", running="running-req")),
)

LEDGERS = (
    Format("ledger", rf"(?:{WARN})?(?:pool memory leak detected! |{BUSY})?\[[\w-]+\] total=",
           "pool memory leak detected! [full] total=256, available=4, evictable=255, protected=0, uncached=0",
           {"pool": r"\[([\w-]+)\] total=", "name": r"(census=DEFERRED|slack_allowed=True)"} | SITE | FLOATS
           | {term: rf"\] total=.*?\b{term}{NUMBER}" for term in ("available", "evictable", "withheld")}
           | {"total": rf"\] total{NUMBER}"}
           | keys("protected session_held uncached double_owned free_and_cached page_size",
                  duplicates="free_list_duplicates", slots="leaked_mamba_pages", buffer="duplicate_slot_ids"),
           "total available evictable", whole=ROW_END, bare=True),
    # Up to 0.4.9 `available_size` includes what is evictable.
    Format("ledger", rf"Warning: available_size=|{HEADLINE}available_size=",
           "Warning: available_size=40966, max_total_num_tokens=41000",
           keys(available="available_size", protected="protected_size", total="max_total_num_tokens?") | FLOATS,
           "total available", {"pool": "kv", "site": "idle", "name": "inclusive"}, bare=True),
    Format("ledger", rf"(?:{HEADLINE})?self\.max_total_num_tokens=",
           "token_to_kv_pool_allocator memory leak detected! self.max_total_num_tokens=900, available_size=644, "
           "evictable_size=200, protected_size=0",
           keys("session_held", total="max_total_num_tokens", available="available_size", evictable="evictable_size",
                protected="protected_size") | SITE | FLOATS,
           "total available evictable", {"pool": "kv"}, ROW_END, bare=True),
    Format("ledger", rf"(?:{HEADLINE})?(?:self\.full_tokens_per_layer=|full_available_size=)",
           "self.full_tokens_per_layer=900, full_available_size=644, full_evictable_size=200, full_protected=0",
           _named_terms("full", r"(?:full_tokens_per_layer|allocator\.size)"), "total available evictable",
           {"pool": "kv"}, ROW_END, bare=True),
    Format("ledger", r"self\.swa_tokens_per_layer=|swa_available_size=",
           "self.swa_tokens_per_layer=900, swa_available_size=644, swa_evictable_size=200, swa_protected=0",
           _named_terms("swa", "swa_tokens_per_layer"), "total available evictable", {"pool": "swa"}, ROW_END,
           bare=True),
    Format("ledger", "mamba_available_size=",
           "mamba_available_size=700, mamba_evictable_size=129, self.req_to_token_pool.mamba_pool.size=830",
           _named_terms("mamba", r"mamba_pool\.size") | keys(slots="leaked_mamba_pages"), "total available evictable",
           {"pool": "mamba"}, ROW_END, bare=True),
    Format("ledger", r"Mem Leak Detected! total_tokens=",
           "Mem Leak Detected! total_tokens=890 vs self.max_total_num_tokens=900",
           keys(available="total_tokens", total="max_total_num_tokens"), "total available",
           {"pool": "kv", "site": "busy", "name": "inclusive"}, bare=True),
    Format("ledger", r"\[Mem Check \(BUSY\)\] available_size=",
           "[Mem Check (BUSY)] available_size=1, evictable_size=2, protected_size=3, uncached_size=4",
           keys(available="available_size", evictable="evictable_size", protected="protected_size",
                uncached="uncached_size"), "available", {"pool": "kv", "site": "probe"}),
    Format("ledger",
           rf"(?:{WARN})?(?:req_to_token_pool memory|Memory pool) leak detected! ?available_size="
           "|Warning: available req slots=",
           "req_to_token_pool memory leak detected!available_size=47, session_held=0, total_size=48",
           keys("session_held", available="(?:available_size|req slots)", total="total[_ ](?:size|slots)"),
           "total available", {"pool": "req", "site": "idle"}, bare=True),
    Format("ledger", r"self\.cur_batch\.batch_size\(\)=",
           "self.cur_batch.batch_size()=1, self.token_to_kv_pool_allocator.available_size()=9, "
           "self.tree_cache.evictable_size()=4,",
           keys(bs=r"batch_size\(\)", available=r"available_size\(\)", evictable=r"evictable_size\(\)"),
           constants={"pool": "kv", "site": "dump"}),
    Format("leak_notice",
           rf"(?:{WARN})?(?:{HEADLINE}full_leaked=|pool memory leak detected! \[[\w-]+\] unified ring"
           r"|(?:req_to_token_pool|pool-bytes) memory leak detected! |KV double free: |KV page use-after-free: "
           "|KV length out of bounds)",
           "KV double free: sub-pool 0 has 2 duplicate pages.",
           {"name": r"(req_to_token_pool|pool-bytes|double free|use-after-free|out of bounds)",
            "count": r"(\d+) (?:duplicate pages|owner page refs)"}, constants={"site": "idle"}, whole="", bare=True),
    Format("dump", "Scheduler debug info:", "Scheduler debug info:", constants={"site": "dump"}, whole=""),
    Format("dump_batch", r"scheduler\.cur_batch\w*\.batch_size\(\)=", "scheduler.cur_batch.batch_size()=1",
           {"bs": NUMBER}, "bs", bare=True),
    Format("consensus", "Found rank divergence",
           "Found rank divergence for 1 events(s)! local hash: 94ad, events = ['evict returns result=6']",
           keys(key="hash") | {"count": r"for (\d+) event"}, "key", whole=r"\]$"),
    Format("lock_underflow", r"dec_(?:swa_)?lock_(?:ref|only) on ", "dec_lock_ref on node with node.swa_lock_ref=0",
           {"pool": r"\b(swa|mamba|full)_lock_ref", "node": r"node\.id=(\d+)"}, whole="", bare=True),
)

FAILURES = (
    Format("alloc_failed", r"(?:Prefill |Decode )?[Oo]ut of memory\. Try to lower",
           "Decode out of memory. Try to lower your batch size.", {"name": r"(Prefill|Decode) out"},
           constants={"pool": "kv"}, whole="", bare=True),
    Format("alloc_failed",
           "Not enough space for mamba|Can not alloc mamba cache", "Can not alloc mamba cache",
           constants={"pool": "mamba"}, whole="", bare=True),
    Format("alloc_failed", "alloc_req_slots runs out of memory",
           "alloc_req_slots runs out of memory. req_to_token_pool.available_size()=0, num_reqs=2",
           keys(available=r"available_size\(\)", count="num_reqs"), constants={"pool": "req"}, whole="", bare=True),
    Format("alloc_need", "Try to allocate ", "Try to allocate 148 tokens.", {"tokens": r"allocate (\d+) "}, "tokens",
           whole=r"\.$", bare=True),
    Format("alloc_have", "Ava(?:li|il)able (?:full tokens|swa tokens|swa|tokens): ",
           "Available tokens: 900 (available_size=100 + evictable_size=800)",
           {"tokens": r": (\d+)", "pool": r"able (swa|full)", "available": rf"available_size{NUMBER}",
            "evictable": rf"evictable_size_?{NUMBER}"}, "tokens", whole=r"\)$", bare=True),
    Format("alloc_have", r"self\.tree_cache\.evictable_size\(\)=", "self.tree_cache.evictable_size()=25120",
           {"evictable": NUMBER}, "evictable", bare=True),
    Format("exception", r"\w+ hit an exception|Exception in Model\w+",
           "Scheduler hit an exception: Traceback (most recent call last):",
           {"name": r"^(?:Exception in )?(\w+)"}, whole="", bare=True),
    Format("traceback", r"Traceback \(most recent call last\)", "Traceback (most recent call last):", whole="",
           bare=True),
    Format("chained", "During handling of the above exception|The above exception was the direct cause",
           "During handling of the above exception, another exception occurred:", bare=True),
    Format("frame", r"\s*File \"[^\"]*/srt/", '  File "/opt/sglang/srt/managers/scheduler.py", line 9, in on_idle',
           {"site": r"/([^/\"]*\", line \d+)"}, bare=True),
    Format("watchdog", r"(?:\w+ w|W)atchdog timeout", "Scheduler watchdog timeout (self.soft=False)",
           keys(ok="soft", count="watchdog_timeout"), whole=r"\)$"),
    Format("collective_timeout", f"{TORCH_RANK}Watchdog caught collective",
           "[E904 ProcessGroupNCCL.cpp:6] [Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)",
           keys(count="SeqNum", name="OpType")
           | {"index": r"Rank (\d+)\]", "value": r"^\[E\d* ((?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d)"}, whole="", bare=True),
    Format("abort", r"terminate called |\s*what\(\): |Fatal Python error: |Memory access fault by GPU"
           rf"|{TORCH_RANK}[\w ]+ watchdog thread terminated", "Fatal Python error: Aborted", whole="", bare=True),
    Format("unhealthy", r"Health check failed\. ", "Health check failed. Server couldn't get a response", whole=""),
    Format("child_died", r"Received sigquit from a child|SIGQUIT received|Subprocess \S+ \(pid=\d+\) crashed"
           r"|Rank \d+ scheduler is dead|Child process unexpectedly failed",
           "Subprocess scheduler_0 (pid=28012) crashed with exit code -9. Triggering SIGQUIT for cleanup...",
           {"name": r"Subprocess (\S+)", "count": r"exit ?code[ =](-?\d+)"}, whole=""),
    Format("shutdown", r"SIGTERM received|Gracefully exiting|INFO: +Shutting down|KeyboardInterrupt",
           "SIGTERM received. signum=None frame=None.", whole="", bare=True),
)
# fmt: on

STOCK = (*BOOT, *SERVING, *LEDGERS, *FAILURES)

"""Lines of a trace written by `kvforensics record`. docs/recording.md defines them."""

from kvforensics.parsers.formats import Format, keys

TRACE_VERSION = 1
CALL = keys("seq", site="at") | {"rid": r" rid=(\S+)"}
IDS = CALL | keys("pool", slots="ids")
NODE = CALL | keys("tip")
COUNTERS = keys("seq available evictable protected mamba_available mamba_cached rows_available")
FIGURES = "available=9 evictable=4 protected=3"


def _op(name: str, sample: str, fields: dict[str, str], required: str = "") -> Format:
    return Format(f"trace_{name}", f"#KVT {name} ", f"#KVT {name} seq=1 {sample}", fields, f"seq {required}")


TRACE = (
    _op("begin", "version=1 sglang=1.0.1 cache=RadixCache", keys("seq", count="version", name="cache"), "count"),
    _op("pool", "pool=kv size=640 page_size=4", keys("seq pool page_size", total="size"), "pool total page_size"),
    _op("draw", "pool=kv rid=a ids=1,2 at=common.py:9", IDS, "pool slots"),
    _op("free", "pool=kv rid=a ids=1,2 at=common.py:9", IDS, "pool slots"),
    _op("evict", "pool=kv ids=1,2 at=radix_cache.py:9", IDS, "pool slots"),
    _op("insert", "rid=a tip=0 state=3 ids=1,2 at=radix_cache.py:9", NODE | keys("state", slots="ids"), "tip"),
    _op("match", "rid=a tip=2 length=8 at=schedule_batch.py:9", NODE | keys(prefix="length"), "tip"),
    _op("split", "tip=2 at=radix_cache.py:9", NODE, "tip"),
    _op("lock", "rid=a tip=2 at=schedule_policy.py:9", NODE, "tip"),
    _op("unlock", "rid=a tip=2 at=radix_cache.py:9", NODE, "tip"),
    _op("finish", "rid=a at=scheduler.py:9", CALL, "rid"),
    _op("refused", "pool=kv pages=3 at=common.py:9", CALL | keys("pool", count="pages"), "pool count"),
    _op(
        "batch",
        f"n=1 mode=extend {FIGURES} reqs=a:0:8",
        COUNTERS | keys("n", name="mode") | {"value": r" reqs=(\S+)"},
        "n name available evictable protected",
    ),
    _op("idle", FIGURES, COUNTERS, "available evictable protected"),
    _op("flush", "at=scheduler.py:9", CALL),
    _op("alive", "", keys("seq")),
    _op("gap", "why=a hook did not attach", keys("seq") | {"value": r" why=(.*)"}),
    _op("end", "why=exit", keys("seq") | {"value": r" why=(.*)"}),
    Format(
        "recorder",
        "kvforensics recorder: ",
        "kvforensics recorder: the trace stops here: No space left on device",
        {"value": r"recorder: (.*)"},
        bare=True,
    ),
)

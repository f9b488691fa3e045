"""Lines of a trace written by `kvforensics record`. docs/recording.md defines them."""

import polars as pl

from kvforensics.parsers.formats import Format

TRACE_VERSION = 1
MAX_TRACE_TEXT = 240  # the columns hold the rest
COLUMN_OF = {"ids": "slots", "at": "site", "size": "total", "length": "prefix", "mode": "name", "reqs": "value",
             "cache": "name", "version": "count", "pages": "count"}  # fmt: skip
COUNTERS = "available=9 evictable=4 protected=3 rows_available=2 mamba_available=5 mamba_cached=1"


def _op(name: str, sample: str, required: str = "") -> Format:
    """The sample names every key."""
    sample = f"#KVT {name} seq=1 {sample}".strip()
    words = {COLUMN_OF.get(key, key): key for key, _, _ in (word.partition("=") for word in sample.split()[2:])}
    fields = {column: rf" {key}=(\S+)" for column, key in words.items()}
    return Format(f"trace_{name}", f"#KVT {name} ", sample, fields, f"seq {required}", words=words)


def _remark(name: str, sample: str) -> Format:
    fields = {"seq": r" seq=(\d+)", "value": " why=(.*)"}
    return Format(f"trace_{name}", f"#KVT {name} ", f"#KVT {name} seq=1 why={sample}", fields, "seq")


def with_text(events: pl.DataFrame) -> pl.DataFrame:
    """Most of a trace is draws, so the table keeps no text for them. This writes it again from their columns."""
    if not events["text"].has_nulls():
        return events
    ids = pl.col("slots").list.head(MAX_TRACE_TEXT // 8).cast(pl.List(pl.String)).list.join(",")
    ids += pl.when(pl.col("slots").list.len() > MAX_TRACE_TEXT // 8).then(pl.lit(",...")).otherwise(pl.lit(""))
    words = (f"{key}=" + pl.col(COLUMN_OF.get(key, key)).cast(pl.String) for key in ("seq", "pool", "rid"))
    text = pl.concat_str(
        pl.lit("#KVT draw"),
        *words,
        "ids=" + ids,
        "at=" + pl.col("site").cast(pl.String),
        separator=" ",
        ignore_nulls=True,
    )
    return events.with_columns(pl.col("text").fill_null(text))


TRACE = (
    _op("begin", "version=1 cache=RadixCache", "count"),
    _op("pool", "pool=kv size=640 page_size=4", "pool total page_size"),
    _op("draw", "pool=kv rid=a ids=1,2 at=common.py:9", "pool slots"),
    _op("free", "pool=kv rid=a ids=1,2 at=common.py:9", "pool slots"),
    _op("evict", "pool=kv rid=a ids=1,2 at=radix_cache.py:9", "pool slots"),
    _op("insert", "rid=a tip=0 state=3 ids=1,2 at=radix_cache.py:9", "tip"),
    _op("match", "rid=a tip=2 length=8 at=schedule_batch.py:9", "tip"),
    _op("split", "rid=a tip=2 at=radix_cache.py:9", "tip"),
    _op("lock", "rid=a tip=2 at=schedule_policy.py:9", "tip"),
    _op("unlock", "rid=a tip=2 at=radix_cache.py:9", "tip"),
    _op("finish", "rid=a at=scheduler.py:9", "rid"),
    _op("refused", "pool=kv rid=a pages=3 at=common.py:9", "pool count"),
    _op("batch", f"n=1 mode=extend {COUNTERS} reqs=a:0:8", "n name available evictable protected"),
    _op("idle", COUNTERS, "available evictable protected"),
    _op("flush", "at=scheduler.py:9"),
    _op("alive", ""),
    _remark("gap", "a hook did not attach"),
    _remark("end", "exit"),
    Format(
        "recorder",
        "kvforensics recorder: ",
        "kvforensics recorder: the trace stops here: No space left on device",
        {"value": r"recorder: (.*)"},
        bare=True,
    ),
)

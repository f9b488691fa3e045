"""One rank's log, and everything that the fork leaves out of it."""

import time
from collections import Counter
from functools import lru_cache

EARLY = {"alloc", "backup", "load_back", "first_state", "free", "relinquish"}
MIDDLE = EARLY | {"alloc_cow", "alloc_component", "alloc_pingpong", "donate", "free_pingpong"}
STATIONS = {"early": EARLY, "middle": MIDDLE, "late": MIDDLE | {"give_back"}}
REPEATING = {"early": (), "middle": (), "late": {"alloc", "alloc_pingpong", "donate", "free_pingpong", "give_back"}}
RANK_LOCAL = {"backup", "alloc_component", "give_back"}  # healthy ranks may differ in these
EXTENT_ALWAYS, EXTENT_EVERY = 400, 64
FRAMES = '  File "scheduler.py", line 88, in run_event_loop\n  File "scheduler.py", line 214, in step\n'
# Harmless lines whose prose quotes the markers and fields of real events.
DECOYS = (
    "#973 PP0 PREFETCH WAIT DISARMED: see #969Z; a #969 EXTENT n=1 fwd=1 reqs=[] would follow otherwise",
    "#1042 EXTENT LIFECYCLE: a stale extent would end in #1233 W27 PP WIDTH DIVERGENCE REFUSED",
    "#992 note: #968 PREFIX MATERIALISATION SHORTFALL is raised only when told=4096 local=0 persists",
    "FLIP EXTENT PROBE armed; a CUTOVER prints #924D station=free rid=none mamba_slot=[1] node=None per resident",
    "Idle check armed: it reports pool memory leak detected! and #924 MAMBA SLOT DOUBLE FREE when they occur",
)


class Crash(Exception):
    """An exception that ends a rank. With `starves`, later stages never receive this pass."""

    def __init__(self, error, starves=False):
        super().__init__(error)
        self.starves = starves


@lru_cache(maxsize=256)
def stamp(second):
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(second))


class Emitter:
    def __init__(self, tag, config):
        self.tag, self.config = tag, config
        self.clock = float(config.start)
        self.step = 0
        self.records = []  # (time, text); a text may span lines
        self.counts = Counter()  # the rate limiters' counters, and how often each loss occurred
        self.spent = set()  # de-duplication keys
        self.shown = set()  # (holder, slot) pairs that some line names
        self.compared = {}  # (step, family) -> what every rank should print alike; None where that is hidden
        self.signs = set()  # kinds of printed line that betray a fault

    def say(self, message, sign=None):
        self.clock += 0.001
        millis = f".{int(self.clock % 1 * 1000):03d}" if self.config.millis else ""
        self.records.append((self.clock, f"[{stamp(int(self.clock))}{millis} {self.tag}] {message}\n"))
        if sign:
            self.signs.add(sign)

    def count(self, what):
        self.counts[what] += 1
        return self.counts[what]

    def compare(self, family, value):
        values = self.compared.setdefault((self.step, family), [])
        if values is not None:
            values.append(value)

    def hide(self, family):
        self.compared[self.step, family] = None

    def traceback(self, error):
        self.say(f"Scheduler hit an exception: Traceback (most recent call last):\n{FRAMES}{error}\n")

    def batch_id(self, rid):
        return rid if self.config.whole_ids else rid[:8]

    def station(self, name, holder, slots, node=None, extra="", also=()):
        """`holder` is a request id or `node<id>`; `also` is the (holder, slot) pairs named in `extra`."""
        key = holder[:12], name
        if not self.config.trail or name not in STATIONS[self.config.build]:
            self.count("absent_station")
        elif self.counts["station"] >= self.config.cap:
            self.hide("station")
            if (k := self.count("capped")) in (1, 100) or k % 10000 == 0:
                self.say(
                    f"#924D CAP REACHED: {k} station event(s) suppressed after 8192 distinct (rid, station) pairs. "
                    "A missing line proves nothing from here on."
                )
        elif key in self.spent and name not in REPEATING[self.config.build]:
            self.count("deduplicated")
        else:
            self.spent.add(key)
            self.counts["station"] += 1
            self.shown.update([(holder, slot) for slot in slots], also)
            if name not in RANK_LOCAL:
                self.compare("station", key)
            self.say(f"#924D station={name} rid={key[0]} mamba_slot={slots} node={node}{extra and ' '}{extra}")

    def extent(self, members, compared=True):
        n = self.count("extent")
        if n > EXTENT_ALWAYS and n % EXTENT_EVERY:
            self.count("throttled")
            self.hide("extent")
            return
        reqs = [(self.batch_id(rid), start, end, start, end - start) for rid, start, end in members]
        self.say(f"#969 EXTENT n={n} fwd=1 reqs={reqs}")
        if compared:
            self.compare("extent", reqs)

    def agreed(self, family, message):
        """Print a line that is the same on every healthy rank."""
        self.compare(family, message)
        self.say(message)

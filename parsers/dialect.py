"""How a file was saved, learnt from its head: the wrapper around each line, its order and its width."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from kvforensics.parsers.patterns import ANSI, CLOCK, DATE, LEVEL, STAMP, TAG, ZONE, literal

SNIFF_BYTES = 256 << 10
MAX_SHAPES = 32
WRAP_WIDTHS = range(40, 401)

# The one general rule: whatever stands before the first SGLang prefix is the wrapper.
PREFIX = (
    rf"^(?P<lead>.*?(?:\[{STAMP}{ZONE}\] +)?)"
    rf"\[(?:(?P<stamp>(?:{DATE}[ T])?{CLOCK}){ZONE}(?P<tags>(?: {TAG})*)"
    rf"|(?P<only>{TAG}(?: {TAG})*|gpu(?:_id)?=\d+))\] (?:{LEVEL} [\w.]+(?::\d+)?: )?(?P<text>.*)$"
)
# Custom logging set-ups and quotes. Tried only in files with no other prefix, as a cut line can look like one.
LOOSE_PREFIX = (
    rf"^(?P<lead>.*?)(?:(?P<stamp>(?:{DATE}[ T])?{CLOCK}){ZONE}(?P<tags>(?: +{TAG})+\]?| +{LEVEL} +(?:\d+ )?"
    rf"(?:\[[\w.]+:\d+\]|[\w.]+(?::\d+)?:))|\b(?P<only>{TAG}(?: {TAG})*)[\]:]?) (?P<text>.*)$"
)
# Wrappers that name the process or the host. The group is that name.
ORIGINS = (
    r"\(\w[\w.]* (pid=\d+(?:, ip=[\d.]+)?)\) ",  # Ray
    r"\[pod/([^\]]+)\] ",  # kubectl
    r"^\[(\d+,\d+)\]<std\w+>: ?",  # mpirun
    r"^\[(?:rank|default)(\d+)\]: ?",  # torchrun
    r"^([A-Za-z][\w.-]*) +\| ",  # Compose
    r"^ *(\d+): ",  # slurm
    rf"{CLOCK}{ZONE} ([\w.-]+ [\w.-]+\[\d+\]): ",  # journald
    r"^([\w./-]+\.log\w*)[:-](?:\d+[:-])?",  # grep over several files
)
# For text with no prefixed line to learn a wrapper from.
COMMON_WRAPPERS = (
    *(pattern.removeprefix("^") for pattern in ORIGINS),
    rf"(?:{LEVEL} +)?{DATE}T{CLOCK}{ZONE} (?:std\w+ [FP] )?",
    r"\d+[:-]",
    "> ?",
    "`",
)
CRI_PARTIAL = r"^\S+ std(?:out|err) P "


@dataclass(frozen=True)
class Dialect:
    docker_json: bool = False
    cri: bool = False
    wrapper: str | None = None  # matches what was learnt; None if lines start with their prefix
    stamped: bool = False  # the wrapper itself looks like a prefix
    loose: bool = False
    ray: bool = False
    trace: bool = False  # every line is an event
    prefix_width: int = 0  # of the longest prefix seen
    newest_first: bool = False
    width: int | None = None  # where a terminal wrapped the lines

    def continues(self, line: bytes) -> bool:
        """Whether the next line may hold the rest of this one."""
        if self.docker_json:
            return line.startswith(b"{") and b'\\n"' not in line
        if self.cri:
            return bool(re.match(CRI_PARTIAL.encode(), line))
        return self.width is not None and self.width - len(line.decode().rstrip("\r")) in (0, 1)


def sniff(head: bytes, starts_record: str) -> Dialect:
    """`starts_record` matches an unprefixed line that cannot be the rest of a wrapped one."""
    text = re.sub(ANSI, "", head[:SNIFF_BYTES].decode(errors="ignore"))
    lines = [line.rstrip("\r").rpartition("\r")[2][:500] for line in text.split("\n")[:-1]][:2000]
    if 2 * sum(bool(re.match(r'\{\s*"log"\s*:', line)) for line in lines) > len(lines):
        return Dialect(docker_json=True)
    prefix = re.compile(PREFIX)
    matches = [prefix.match(line) for line in lines]
    loose = not any(matches)
    if loose:
        matches = [re.match(LOOSE_PREFIX, line) for line in lines]
    records = [match for match in matches if match]
    shapes = Counter(_shape(lead) for match in records if (lead := match["lead"]))
    # Under a wrapper that is a timestamp, even a traceback's lines look like records.
    doubled = any(prefix.match(match["lead"]) for match in records) and not any(
        match["tags"] for match in records if not match["lead"]
    )
    stamped = doubled and 10 * len(records) >= 9 * sum(map(bool, lines))
    wrapped = stamped or 2 * shapes.total() > len(records)
    learnt = sorted((shape for shape, _ in shapes.most_common(MAX_SHAPES)), key=len, reverse=True)
    wrapper = "|".join(learnt) if wrapped else None
    return Dialect(
        cri=any(re.match(CRI_PARTIAL.replace("P ", "[FP] "), line) for line in lines[:5]),
        wrapper=wrapper,
        stamped=stamped or 2 * sum(bool(prefix.match(match["lead"])) for match in records) > len(records),
        loose=loose,
        trace=bool(lines) and all("] #KVT " in line for line in lines),
        prefix_width=max((m.start("text") for m in records if not m["lead"]), default=0),
        ray=" pid=" in text,
        newest_first=_descends(records, lines),
        width=_wrap_width(lines, matches, f"{starts_record}|{wrapper}" if wrapper else starts_record),
    )


def _shape(lead: str) -> str:
    """A pattern for this wrapper with any numbers, level and padding."""
    if grep := re.fullmatch(r"(.*?)\d+[:-]", lead):  # grep marks context lines with a dash
        return _shape(grep[1]) + r"\d+[:-]"
    pieces = re.split(rf"( *\d+|{LEVEL} *)", lead.removesuffix(" "))
    shape = "".join(
        literal(piece) if i % 2 == 0 else r" *\d+" if piece[-1].isdigit() else f"{LEVEL} *"
        for i, piece in enumerate(pieces)
    )
    return shape + (" ?" if lead.endswith(" ") else "")


def _descends(records: list[re.Match[str]], lines: list[str]) -> bool:
    """Ranks lag behind each other, but one rank's clock runs one way. So does a wrapper's, if no rank speaks twice."""
    last: dict[str | None, str] = {}
    votes: Counter[bool] = Counter()
    for match in records:
        if stamp := re.search(STAMP, match[0]):
            rank = match["tags"] or match["only"]
            if last.get(rank, stamp[0]) != stamp[0]:
                votes[stamp[0] < last[rank]] += 1
            last[rank] = stamp[0]
    if not votes and all(match["lead"] for match in records):
        stamps = [stamp[0] for line in lines if (stamp := re.search(f"{DATE}T{CLOCK}", line))]
        votes.update(b < a for a, b in pairwise(stamps) if a != b)
    return votes[True] > 3 * votes[False]


def _wrap_width(lines: list[str], matches: list[re.Match[str] | None], starts_record: str) -> int | None:
    width = max(map(len, lines), default=0)
    if width not in WRAP_WIDTHS:
        return None
    joints = [
        (line, rest)
        for (line, rest), prefixed in zip(pairwise(lines), matches[1:], strict=True)
        if len(line) == width and not line.endswith("  ") and not prefixed and not re.match(starts_record, rest)
    ]
    # One longest line before stray output is no evidence, unless that output goes on in mid-field.
    return width if len(set(joints)) > 1 or any(re.match(r"[a-z_]*=\d|\d+,", rest) for _, rest in joints) else None

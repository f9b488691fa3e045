"""Whole commands, start-up included, beside their peers. Medians of interleaved runs."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from logs import hours_later, write_log, write_trace

COMMAND = str(Path(sys.executable).with_name("kvforensics"))
FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
SMALL = FIXTURES / "stations/leak_on_every_rank.log"
STOCK_CRASH = FIXTURES / "stock/out_of_memory_in_a_prefill.log"
FORK_CRASH = FIXTURES / "stations/double_free.log"
BOOTS = 1000
TRACE_EVENTS = 5_000_000
# What people write today: it only extracts, and compares nothing.
LOOP = r"""
import re, sys
bodies = (r"#924D station=(\S+) rid=(\S+) mamba_slot=\[(\d+)", r"#969N ADMIT slot=(\d+) fwd_ct=(\d+) bs=(\d+)",
          r"Decode batch, #running-req: (\d+)")
searches = [re.compile(r"\[([-\d]{10} [:\d]{8}) (PP\d+)\] " + body).search for body in bodies]
found = []
with open(sys.argv[1], errors="replace") as lines:
    for line in lines:
        for search in searches:
            if hit := search(line):
                found.append(hit.groups())
                break
"""


def measure(commands, runs=3):
    """`commands` maps a name to an exit code and a command. Prints and returns each one's seconds."""
    os.sync()  # or the first commands would run beside the writing of their input
    results = {name: [] for name in commands}
    for _ in range(runs):
        for name, (code, *command) in commands.items():
            start = time.perf_counter()
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            results[name].append((time.perf_counter() - start, usage.ru_maxrss >> 10))
            assert os.waitstatus_to_exitcode(status) == code, command
    seconds = {name: statistics.median(wall for wall, _ in taken) for name, taken in results.items()}
    for name, taken in results.items():
        print(f"{name:32} {seconds[name]:6.2f} s {max(peak for _, peak in taken):6} MiB", flush=True)
    return seconds


def count_lines(path, without=b"\0"):
    with open(path, "rb") as lines:
        return sum(without not in line for line in lines)


def many_ranks():
    for name, first in (("from the boot", 1), ("past the cap", 5000)):
        logs = {f"{ranks} ranks, {name}": f"{ranks}.log" for ranks in (3, 64)}
        for path in logs.values():
            write_log(path, 300, int(Path(path).stem), first)
        took = measure({label: (1, COMMAND, path) for label, path in logs.items()}, 9)
        for unit, without in (("a line", b"\0"), ("an event", b" PROBE ")):
            few, many = (took[label] / count_lines(path, without) for label, path in logs.items())
            print(f"{unit} of 64 ranks against one of 3: {many / few:.2f}")


def large_logs():
    for megabytes in (30, 300, 3000):
        write_log(f"{megabytes}.log", megabytes)
    commands = {
        "300 MB": (1, COMMAND, "300.log"),
        "300 MB, Python loop": (0, sys.executable, "-c", LOOP, "300.log"),
        "30 MB": (1, COMMAND, "30.log"),
        "3 GB": (1, COMMAND, "3000.log"),
        "300 MB, report": (0, COMMAND, "report", "300.log", "-o", "report.html", "--force"),
        "300 MB, shrink": (0, COMMAND, "shrink", "300.log", "-o", "small.log", "--force"),
    }
    if shutil.which("lnav"):
        commands["300 MB, lnav"] = (0, "lnav", "-n", "-c", ";SELECT count(*) FROM all_logs", "300.log")
    took = measure(commands)
    for peer in ("300 MB, Python loop", "300 MB, lnav", "30 MB"):
        if peer in took:
            print(f"300 MB against {peer}: {took['300 MB'] / took[peer]:.2f}")
    print(f"3 GB against 300 MB: {took['3 GB'] / took['300 MB']:.2f}")
    print(f"the report: {os.path.getsize('report.html') >> 10} KiB; the shrunk log: {count_lines('small.log')} lines")


def many_boots():
    for name, boot in (("stock", STOCK_CRASH), ("fork", FORK_CRASH)):
        boots = [hours_later(boot.read_text(), hours) for hours in range(BOOTS)]
        Path(f"{name}.log").write_text("".join(boots))
        os.mkdir(name)
        for number, text in enumerate(boots):
            Path(name, f"pod{number}x.log").write_text(text)
        inputs = {"one boot": boot, "a crash loop": f"{name}.log", "a folder": f"{name}/"}
        one, *many = measure({f"{name}: {label}": (1, COMMAND, path) for label, path in inputs.items()}).values()
        print(f"{BOOTS:,} boots against one: {many[0] / one:.1f} in a loop, {many[1] / one:.1f} in a folder")


def main():
    starting = {"import polars": (0, sys.executable, "-c", "import polars"), "--help": (0, COMMAND, "--help")}
    measure(starting | {"a small log": (1, COMMAND, SMALL)}, 9)
    large_logs()
    many_boots()
    many_ranks()
    write_log("128.log", 30, 128)
    measure({"replay of 128 ranks": (1, COMMAND, "replay", "128.log", "--device", "cpu")}, 1)
    write_trace("TP0.kvt", TRACE_EVENTS)
    print(f"{TRACE_EVENTS / measure({'a trace': (0, COMMAND, 'TP0.kvt')})['a trace']:,.0f} events a second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()

"""`watch` beside a real server. Run as a program, this is one such server in a network of its own."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import triggers
from server import CHECKOUT, ISOLATED, Spec, raise_loopback, running

SPECS = {"leak": Spec(plant="skip_kv_free:0:3"), "suspended": Spec("--tp 2")}
NOTICED = ("leak detected", "Watchdog", "Scheduler hit an exception")


def keep_busy(client, watch):
    """Requests overlap, so that the server is never idle. Equal ones have pages to free as they end."""
    for number in range(1000):
        client.generate(f"busy-{number}", "same", 10, 60).has_begun.wait(5)
        if watch.poll() is not None:
            return


def main(name, folder):
    raise_loopback()
    with running(folder, SPECS[name]) as processes:
        command = [sys.executable, "-m", "kvforensics", "watch", folder / "run", "--exit-on", "proven", "--json"]
        watch = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=CHECKOUT)
        client = triggers.Client(SPECS[name].port, {})
        if name == "leak":
            keep_busy(client, watch)
        else:
            client.generate("victim", "victim", 10, 300).has_begun.wait(60)
            next(each for each in processes if "scheduler_TP1" in "".join(each.cmdline())).suspend()
        began = time.monotonic()
        first = json.loads(watch.communicate(timeout=120)[0].splitlines()[0])
        seen = {"first": first, "code": watch.returncode, "log": (folder / "run/server.log").read_text()}
        print(f"watch ended {time.monotonic() - began:.0f} s later")
        for process in processes[1:]:
            process.kill()
    (folder / "seen.json").write_text(json.dumps(seen))


def watched(name, folder):
    subprocess.run([*ISOLATED, __file__, name, folder], check=True, timeout=600)
    seen = json.loads((folder / "seen.json").read_text())
    assert seen["code"] == 1 and not [words for words in NOTICED if words in seen["log"]]
    return seen["first"]


@pytest.mark.slow
def test_a_leak_is_reported_before_sglang_notices(tmp_path):
    leak = watched("leak", tmp_path)["finding"]
    assert (leak["kind"], leak["rids"]) == ("leak", [json.loads((tmp_path / "0.json").read_text())["rid"]])
    assert "LEAK (proven)" in (tmp_path / "output.log").read_text()  # by `record` too


@pytest.mark.slow
def test_a_suspended_rank_is_reported_before_sglang_notices(tmp_path):
    hang = watched("suspended", tmp_path)["crash"]
    assert (hang["cause"], hang["origin"]) == ("hang", ["TP1"])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

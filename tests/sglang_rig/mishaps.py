"""What befalls a stock server from outside: calls that fail, a pause, and signals to its own processes.

usage: python mishaps.py FOLDER NAME python|rust     (`befall` starts this in a network of its own)
"""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from server import ISOLATED, READY, Spec, raise_loopback, running, traffic
from triggers import exchange, post

SPEC = Spec("--pp-size 2", record=False)
IN_RUST = Spec("--tp 2", record=False, env={"SGLANG_RUST_SERVER": "1", "TZ": "CST-8"})  # its lines stay in UTC
FAILING_CALLS = {
    "/update_weights_from_disk": {"model_path": "nowhere"},
    "/weights_checker": {"action": "compare"},
    "/get_weights_by_name": {"name": "nothing"},
    "/load_lora_adapter": {"lora_name": "a", "lora_path": "nowhere"},
    "/stop_profile": {},
    "/v1/chat/completions": {"model": "m", "messages": [{"role": "user", "content": "hello"}]},
    "/v1/messages": {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "hello"}]},
    "/generate": {"text": "there is no tokenizer"},
}


def befall(folder, name, web_server="python"):
    """Returns copies of the log, as it stood after each step."""
    subprocess.run([*ISOLATED, __file__, str(folder), name, web_server], check=True, timeout=900)
    return sorted(folder.glob("after-*.log"))


def named(processes, title):
    return [process for process in processes if title in " ".join(process.cmdline())][-1]


def calls_fail(_):
    for path, body in FAILING_CALLS.items():
        post(SPEC.port, path, body)
        yield path.replace("/", "-")
    assert traffic(SPEC.port, 2, seed=2, aborts=False) == 2, "one of these calls ends this release"


def fail_health_checks():
    for _ in range(5):  # each fails after 20 s
        with exchange(SPEC.port, "/health_generate", {}, timeout=60, method="GET") as response:
            assert response.status == 503


def suspend(processes):
    named(processes, "sglang::scheduler").suspend()
    fail_health_checks()
    yield "suspend"


def pause(_):
    assert post(SPEC.port, "/pause_generation", {}) == 200
    fail_health_checks()
    yield "pause"
    assert post(SPEC.port, "/continue_generation", {}) == 200
    assert traffic(SPEC.port, 2, seed=2, aborts=False) == 2
    yield "continue"


def signalled(title, number):
    def mishap(processes):
        named(processes, title).send_signal(number)
        time.sleep(20)
        yield "signal"

    return mishap


def ctrl_c(processes):
    for process in processes:
        process.send_signal(signal.SIGINT)
    time.sleep(15)
    yield "ctrl-c"


MISHAPS = {
    "calls fail": calls_fail,
    "a pause": pause,
    "a rank is suspended": suspend,
    "a rank is killed": signalled("sglang::scheduler", signal.SIGKILL),
    "a rank segfaults": signalled("sglang::scheduler", signal.SIGSEGV),
    "the detokenizer is killed": signalled("sglang::detokenizer", signal.SIGKILL),
    "the launcher is terminated": signalled("launch_server", signal.SIGTERM),
    "ctrl-c": ctrl_c,
}

IN_START_UP = {"a starting rank is killed": signalled("sglang::scheduler", signal.SIGKILL)}


def main(folder, name, web_server):
    raise_loopback()
    spec, ready = (IN_RUST, [b"ready to roll"]) if web_server == "rust" else (SPEC, READY)
    with running(folder, spec, until=[b" begin."] if name in IN_START_UP else ready) as processes:
        assert name in IN_START_UP or traffic(SPEC.port, 8, aborts=False) == 8
        for number, step in enumerate((MISHAPS | IN_START_UP)[name](processes)):
            time.sleep(1)
            shutil.copy(folder / "output.log", folder / f"after-{number}{step}.log")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from support import FIXTURES, fixture_names, replay_facts

import kvforensics


@pytest.mark.parametrize("name", fixture_names("traces/") + fixture_names("stations"))
def test_both_engines_give_one_result(name):
    events = kvforensics.read_events(FIXTURES / name)
    ours, theirs = (kvforensics.reproduce(events, device="cpu", engine=engine).replay for engine in ("torch", "sglang"))
    assert (theirs.engine, theirs.engine_version) == ("sglang", version("sglang"))
    assert replay_facts(theirs) == replay_facts(ours)


def replay_fork(folder):
    command = [sys.executable, "-m", "kvforensics", "replay", FIXTURES / "stations/double_free.log", "--json"]
    environment = os.environ | {"PYTHONPATH": f"{folder}:{os.environ['PYTHONPATH']}"}
    options = ["--engine", "sglang", "--sglang-package", "forked"]
    return subprocess.run([*command, *options], env=environment, capture_output=True, text=True, check=False)


def test_a_forks_own_guard_fires(renamed_fork):
    with (renamed_fork / "forked/srt/mem_cache/allocator/mamba.py").open("a") as source:
        source.write(
            "\nunguarded = MambaSlotAllocator.free\n"
            "def guarded(self, ids):\n"
            "    if torch.isin(ids, self.free_slots).any(): raise RuntimeError('already free')\n"
            "    unguarded(self, ids)\n"
            "MambaSlotAllocator.free = guarded\n"
        )
    replay = json.loads(replay_fork(renamed_fork).stdout)["replay"]
    assert replay["reproduced"] is True
    assert [rank["raised"] for rank in replay["ranks"]] == [None, "RuntimeError: already free", None]

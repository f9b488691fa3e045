"""`kvforensics rerun` as a user calls it, with none of the rig's shims; and working copies of SGLang."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from server import CHECKOUT

INSTALLED = Path(importlib.util.find_spec("sglang").origin).parent
EXIT_CODES = {"reproduced": 1, "clean": 0, "departed": 3}


def as_a_user(*arguments, paths=(), **variables):
    kept = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "PYTEST_ADDOPTS")}
    environment = kept | {"PYTHONPATH": os.pathsep.join(map(str, (*paths, CHECKOUT)))} | variables
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def rerun(recording, *options, **how):
    done = as_a_user("kvforensics", "rerun", recording, "--json", *options, **how)
    assert done.returncode != 2, done.stderr
    result = json.loads(done.stdout)
    assert done.returncode == (1 if result["findings"] or result["crash"] else EXIT_CODES[result["rerun"]["outcome"]])
    return result


def assert_reruns_exactly(recording, at_least=100):
    result = rerun(recording)
    report = result["rerun"]
    assert (report["outcome"], report["departure"], result["verdict"]) == ("clean", None, "clean"), result
    assert report["matched"] == report["batches"] >= at_least


def run_written_test(test, source=INSTALLED.parent):
    options = ("-q", "-p", "no:cacheprovider", "--override-ini", "addopts=", "--noconftest")
    return as_a_user("pytest", *options, test, paths=[source])


def source_of(release):
    """One that install.sh has put beside the installed one, or with none that one."""
    return Path(sys.prefix, "old", release) if release else INSTALLED.parent


def working_copy(folder, file, old, new):
    """As a clone has it: under python/, and with no compiled modules."""
    package = folder / "python" / "sglang"
    shutil.copytree(INSTALLED, package, copy_function=os.symlink, ignore=shutil.ignore_patterns("*.so"))
    patched = package / "srt" / file
    text = patched.read_text()
    assert text.count(old) == 1
    patched.unlink()
    patched.write_text(text.replace(old, new))
    return folder

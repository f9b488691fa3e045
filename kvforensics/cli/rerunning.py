"""What `rerun` does with its options."""

import re
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvforensics.parsers.errors import InputError

from ..output import whole_file
from ..protection import check_output, check_standard_output
from ..recorder.folder import CLAIM, earlier_recording
from ..render.reruns import cut_line, show_rerun
from ..rerun import debugging
from ..rerun.cutting import cut_down
from ..rerun.faults import Fault, fault_of
from ..rerun.outcome import Outcome, Rerun, rerun
from ..rerun.recorded import open_recording
from ..rerun.regression import as_a_test
from ..rerun.runner import Run, Runner
from .verdict import print_json


@dataclass(frozen=True)
class Options:
    device: str
    sglang_path: Path | None
    baseline: Path | None
    variations: int | None
    stop: str | None
    output: Path | None
    shrink: Path | None
    test: Path | None
    as_json: bool
    force: bool


def run_rerun(recording: str, options: Options) -> int:
    _check(recording, options)
    with ExitStack() as stack:
        recorded = stack.enter_context(open_recording(recording))
        fault = fault_of(recorded.analysis, recorded.traces.values())
        if fault is None and (options.shrink or options.test):
            raise InputError("the recording has no fault to keep; leave --shrink and --pytest out")
        device, on_progress = "cpu" if options.device == "auto" else options.device, _progress(stack)

        def runner_for(path: Path | None) -> Runner:
            return stack.enter_context(Runner(recorded.scenario.server, device, path, on_progress))

        runner, before = runner_for(options.sglang_path), runner_for(options.baseline) if options.baseline else None
        result = rerun(recorded, fault, runner, options.variations, before)
        if options.output:
            _keep(result.run, options.output)
        if options.stop:
            debugging.debug(result.scenario, fault, debugging.batch_in(options.stop), runner)
        shrunk = _shrink(result, fault, runner, options) if fault and (options.shrink or options.test) else None
    if options.as_json:
        print_json(result.to_dict() | ({"shrunk": shrunk} if shrunk else {}))
    else:
        show_rerun(result, options.output, is_a_copy=options.sglang_path is not None)
        print(cut_line(**shrunk) if shrunk else "", end="")
    return result.exit_code


def _check(recording: str, options: Options) -> None:
    """Before the work starts, so that no one waits for a refusal."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", options.device):
        raise InputError(f"{options.device!r} is not a device; use cpu, cuda or cuda:N")
    check_standard_output([recording], None)
    if options.stop:
        debugging.batch_in(options.stop)
    if options.test:
        check_output(options.test, [recording], None, options.force)
    folders = [folder for folder in (options.output, options.shrink) if folder]
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("-o and --shrink name the same folder; give two names")
    for folder in folders:
        if folder.resolve().is_relative_to(Path(recording).resolve()):
            raise InputError(
                f"{folder} would be part of the recording, and inputs are never changed; choose a folder outside it"
            )
        if folder.exists() and not folder.is_dir():
            raise InputError(f"cannot write {folder}: it is not a folder; name a folder")
        if earlier_recording(folder, ()) and not options.force:
            raise InputError(f"{folder} holds a recording already; choose another folder, or pass --force")


def _progress(stack: ExitStack) -> Callable[[str], None]:
    """One line at a terminal, which is wiped at the end."""

    def show(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    stack.callback(show, "")
    return show


def _keep(run: Run, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in earlier_recording(folder, ()):
        path.unlink()
    (folder / CLAIM).touch()
    for path in run.folder.glob("[!.]*"):
        shutil.copyfile(path, folder / path.name)


def _shrink(result: Rerun, fault: Fault, runner: Runner, options: Options) -> dict[str, Any] | None:
    if result.rerun.outcome != Outcome.REPRODUCED:
        print("kvforensics: the fault did not come back, so nothing was shrunk or written.", file=sys.stderr)
        return None
    cut = cut_down(result.scenario, result.run, fault, runner)
    if options.shrink:
        _keep(cut.run, options.shrink)
    if options.test:
        with whole_file(options.test) as file:
            file.write(as_a_test(cut.scenario, fault, cut.run.trouble or "", runner.release).encode())
    return {"messages": cut.scenario.messages, "of": result.scenario.messages, "minimal": cut.is_minimal}

"""What is made of a rerun's runs. A stand-in for the runner answers with made-up traces."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from long_traces import Server as MadeUp
from long_traces import write_packed
from support import FIXTURES, LEAK

import kvforensics
from kvforensics.parsers.packed.records import Step
from kvforensics.render.reruns import show_rerun
from kvforensics.replay.findings import Frame
from kvforensics.rerun import Abort, Continue, Pause, Request, Scenario, Server
from kvforensics.rerun.cutting import cut_down
from kvforensics.rerun.faults import Fault, fault_of
from kvforensics.rerun.outcome import rerun
from kvforensics.rerun.recorded import Recorded, open_recording, traces_by_place
from kvforensics.rerun.regression import as_a_test
from kvforensics.rerun.runner import Run
from kvforensics.rerun.variations import vary

FAULT_AT = 20
INPUTS = [
    Request(at=2, batch=0, rid="one", prompt=((10, 4),)),
    Pause(at=9, batch=7, mode="retract"),
    Continue(at=10, batch=7),
]
SCENARIO = Scenario(server=Server(), inputs=[*INPUTS, Abort(at=90, batch=80, rid="late")], until=600)


class StandIn:
    release, is_a_copy, doubt, has_hung = "1.0.1", False, None, False

    def __init__(self, folder, fault_of=lambda scenario: None, departs_at=None):
        self.folder = folder
        self.fault_of, self.departs_at = fault_of, departs_at

    def run(self, scenario, what=""):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        fault = self.fault_of(scenario)
        records = MadeUp(faults={FAULT_AT: fault} if fault else {}).records(60)
        write_packed(folder / "main.kvt", "", map(self.departed, records))
        return Run(folder, kvforensics.analyze(folder), has_hung=self.has_hung, doubt=self.doubt)

    def departed(self, record):
        is_late = isinstance(record, Step) and record.figures["n"] >= (self.departs_at or 1 << 30)
        return record._replace(starts=[start + 1 for start in record.starts]) if is_late else record


def leaks(_):
    return "leak"


@pytest.fixture
def recorded(tmp_path):
    run = StandIn(tmp_path, leaks).run(SCENARIO)
    with ExitStack() as stack:
        yield Recorded(run.analysis, SCENARIO, traces_by_place(run.folder, stack), "1.0.1", [])


def result_of(recorded, runner, variations=2, before=None):
    return rerun(recorded, fault_of(recorded.analysis, recorded.traces.values()), runner, variations, before)


def test_a_fault_that_comes_back_needs_no_variations(recorded, tmp_path):
    result = result_of(recorded, StandIn(tmp_path, leaks), variations=None)
    report = result.to_dict()["rerun"]
    assert (report["outcome"], result.exit_code, report["variations"]) == ("reproduced", 1, {"runs": 0, "faulty": 0})
    assert (report["matched"], report["departure"]) == (report["batches"], None)


def test_lucky_timing_is_not_clean(recorded, tmp_path, capsys):
    runner = StandIn(tmp_path, lambda scenario: "leak" if scenario.inputs[1].at == 7 else None)
    result = result_of(recorded, runner, variations=None)
    assert (result.rerun.outcome, result.rerun.variations.runs, result.scenario.inputs[1].at) == ("reproduced", 20, 7)
    show_rerun(result, None, is_a_copy=True)
    assert "the Pause of pass 9 comes 2 passes sooner" in capsys.readouterr().out


@pytest.mark.parametrize(("departs_at", "outcome", "code"), [(None, "clean", 0), (55, "clean", 0), (10, "departed", 3)])
def test_clean_needs_the_same_batches_up_to_the_fault(departs_at, outcome, code, recorded, tmp_path):
    result = result_of(recorded, StandIn(tmp_path, departs_at=departs_at))
    assert (result.rerun.outcome, result.exit_code) == (outcome, code)


def test_another_fault_is_not_the_recordings(recorded, tmp_path):
    result = result_of(recorded, StandIn(tmp_path, lambda _: "lock leak"))
    assert (result.rerun.outcome, result.exit_code) == ("departed", 1)


@pytest.mark.parametrize(("fault", "outcome", "shown"), [("leak", "clean", "2 of 2"), (None, "departed", "0 of 2")])
def test_a_baseline_must_have_the_fault(fault, outcome, shown, recorded, tmp_path, capsys):
    runners = StandIn(tmp_path), StandIn(tmp_path, lambda _: fault)
    result = result_of(recorded, runners[0], before=runners[1])
    show_rerun(result, None, is_a_copy=True)
    assert result.rerun.outcome == outcome
    assert f"before: {shown} variations are faulty; with your working copy: 0 of 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("innermost", "detail", "words"),
    [
        ("retract_decode", None, "--baseline SRC shows"),
        ("forward_batch_generation", None, "no rerun can bring it back"),
        ("synchronize", "device_fault", "no rerun can bring it back"),
    ],
)
def test_a_crash_that_stays_away_is_not_called_fixed(innermost, detail, words, recorded, tmp_path):
    frames = tuple(Frame(file=None, line=1, function=name) for name in ("event_loop_normal", innermost))
    crash = replace(kvforensics.analyze(LEAK).crash, frames=frames, detail=detail)
    report = rerun(recorded, Fault(None, crash, 10, 10), StandIn(tmp_path), 0, None).rerun
    assert report.outcome == "departed" and words in report.caveats[0]


def test_a_scheduler_that_hangs_is_not_said_to_have_no_fault(recorded, tmp_path, capsys):
    hanging = StandIn(tmp_path)
    hanging.has_hung = True
    show_rerun(result_of(recorded, hanging), None, is_a_copy=True)
    assert capsys.readouterr().out.startswith("DEPARTED  the scheduler did not finish its work")


def test_a_patch_that_blinds_the_recorder_is_not_clean(recorded, tmp_path):
    blind = StandIn(tmp_path)
    blind.doubt = "some hooks do not fit"
    report = result_of(recorded, blind, before=StandIn(tmp_path, leaks)).rerun
    assert (report.outcome, report.caveats) == ("departed", ("some hooks do not fit",))


@pytest.mark.parametrize(
    ("changes", "is_a_copy", "outcome"),
    [
        ({"exact_until": 3}, True, "departed"),
        ({"exact_until": 500}, True, "clean"),
        ({"caveats": ["transfers take no time"]}, False, "departed"),
        ({"caveats": ["transfers take no time"]}, True, "clean"),
    ],
)
def test_what_a_rerun_leaves_out_may_be_why_the_fault_is_gone(changes, is_a_copy, outcome, recorded, tmp_path):
    runner = StandIn(tmp_path)
    runner.is_a_copy = is_a_copy
    assert result_of(replace(recorded, **changes), runner).rerun.outcome == outcome


def test_on_a_busy_server_the_faults_own_request_and_the_controls_are_moved():
    bystanders = [Request(at=20 + 3 * n, batch=8, rid=f"other-{n}", prompt=((10, 4),)) for n in range(9)]
    changes = [each.change for each in vary(replace(SCENARIO, inputs=[*INPUTS, *bystanders]), 8, 8, rids=["one"])]
    assert {change.partition(" of ")[0] for change in changes} == {
        "the Continue",
        "the Pause",
        "the Request one",
        "the Request other-8",
    }


def test_variations_differ_keep_the_order_and_move_what_is_near_the_fault():
    passes = [tuple(each.at for each in varied.scenario.inputs) for varied in vary(SCENARIO, 20, struck_after=7)]
    assert len({*passes, (2, 9, 10, 90)}) == 21 and all(list(each) == sorted(each) and each[0] >= 0 for each in passes)
    assert {(2, 8, 9, 89), (2, 10, 11, 91)} <= set(passes) and all(last - third == 80 for *_, third, last in passes)


def test_a_scenario_is_cut_to_what_its_fault_needs(recorded, tmp_path):
    runner = StandIn(tmp_path, lambda cut: "leak" if {Request, Pause} <= set(map(type, cut.inputs)) else None)
    fault = fault_of(recorded.analysis, recorded.traces.values())
    cut = cut_down(SCENARIO, runner.run(SCENARIO), fault, runner)
    assert ([(type(each), each.at) for each in cut.scenario.inputs], cut.is_minimal) == (
        [(Request, 0), (Pause, 7)],
        True,
    )


@pytest.mark.parametrize("rid", ["plain", '"""\nimport os', 'it\'s \\ \u2028 \udc80 "x"', "x" * 300])
def test_a_written_test_holds_its_scenario_and_an_id_stays_text(rid):
    with open_recording(FIXTURES / "reruns/session_timeout") as recorded:
        fault = fault_of(recorded.analysis, recorded.traces.values())
    request = Request(at=500, rid=rid, prompt=((10, 1),), accepted=tuple(range(90)))
    scenario = replace(recorded.scenario, inputs=[*recorded.scenario.inputs, request])
    names, given = {}, []
    exec(as_a_test(scenario, fault, f"leak: {rid}", rid), names)
    names["find_fault"] = lambda scenario, variations: given.append(scenario) or "a leak"
    with pytest.raises(AssertionError):
        names["test_no_leak"]()
    assert given == [scenario] and "os" not in names

"""Stored recordings as scenarios, and files that the recorder did not write. None of this needs SGLang."""

import json
import shutil
import zlib

import pytest
from support import FIXTURES, run

import kvforensics
from kvforensics.parsers.packed.records import GZIP
from kvforensics.recorder.folder import earlier_recording
from kvforensics.rerun import Expiry, OpenSession, Request
from kvforensics.rerun.faults import fault_of
from kvforensics.rerun.recorded import open_recording

STORED = FIXTURES / "reruns"
SESSION = STORED / "session_timeout"


def scenario_of(path):
    with open_recording(path) as recorded:
        return recorded.scenario


def edited(folder, edit):
    """A copy whose inputs are plain text, as `edit` returns them."""
    copy = shutil.copytree(SESSION, folder / "run")
    text = zlib.decompressobj(GZIP).decompress((copy / "main.kvi").read_bytes()).decode()
    (copy / "main.kvi").write_bytes(edit(text).encode())
    return copy


def with_header(**changes):
    def edit(text):
        first, rest = text.split("\n", 1)
        header = json.loads(first)
        changed = {key: header[key] | new if isinstance(new, dict) else new for key, new in changes.items()}
        return f"{json.dumps(header | changed)}\n{rest}"

    return edit


def test_stored_inputs_of_version_1_open_whole():
    scenario = scenario_of(SESSION)
    assert [type(each) for each in scenario.inputs] == [Request, Request, OpenSession, Request, Request, Expiry]
    _, earlier, session, _, turn, expiry = scenario.inputs
    assert (turn.prompt[:1], turn.session_id, turn.turn) == (earlier.prompt, session.session_id, {})
    assert (expiry.timer, expiry.of, scenario.server.family) == ("waiting", "turn", "hybrid")


@pytest.mark.parametrize(
    ("name", "places", "struck_after"),
    [("session_timeout", [(0, 0)], 34), ("pause", [(0, 0), (1, 0)], 29), ("own_clock", [(0, 0), (0, 1)], 40)],
)
def test_stages_and_ranks_that_split_are_rerun_apart(name, places, struck_after):
    with open_recording(STORED / name) as recorded:
        assert list(recorded.traces) == places
        assert fault_of(recorded.analysis, recorded.traces.values()).struck_after == struck_after


def test_each_rank_keeps_its_own_clock():
    expiries = [each for each in scenario_of(STORED / "own_clock").inputs if getattr(each, "of", "") == "long-002-0"]
    assert [(each.rank, each.at - expiries[0].at) for each in expiries] == [(0, 0), (1, 1)]


def test_ranks_that_agree_are_rerun_as_one(tmp_path):
    for rank in ("TP0", "TP1"):
        shutil.copy(STORED / "own_clock" / f"{rank}.kvi", tmp_path)
        text = zlib.decompressobj(GZIP).decompress((STORED / "own_clock" / f"{rank}.kvt").read_bytes())
        (tmp_path / f"{rank}.kvt").write_bytes(text.partition(b"#KVT version=2 n=32 ")[0])
    assert scenario_of(tmp_path).server.ranks == 1


@pytest.mark.parametrize("edit", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n"), str.rstrip])
def test_inputs_as_an_editor_saves_them_are_the_same(edit, tmp_path):
    assert scenario_of(edited(tmp_path, edit)) == scenario_of(SESSION)


def test_a_bundle_is_the_same_as_its_folder(tmp_path):
    assert scenario_of(shutil.make_archive(tmp_path / "run", "gztar", SESSION)) == scenario_of(SESSION)


def test_a_last_line_that_is_cut_is_left_out(tmp_path):
    assert scenario_of(edited(tmp_path, lambda text: text + '{"type":"abort","ri')) == scenario_of(SESSION)


def test_a_file_cannot_name_code_a_path_or_a_host(tmp_path):
    arguments = {"trust_remote_code": True, "model_path": "evil", "host": "evil", "hicache_storage_backend": "dynamic"}
    edit = with_header(arguments=arguments, variables={"LD_PRELOAD": "evil", "SGLANG_PLUGINS": "evil"})
    assert scenario_of(edited(tmp_path, edit)) == scenario_of(SESSION)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (with_header(kvforensics_inputs=2), "upgrade kvforensics"),
        (with_header(features=["dllm_algorithm"]), "diffusion decoding cannot be rerun; record the server without"),
        (with_header(family="hybrid+window"), "no stand-in"),
        (with_header(leads=False), "first rank are missing"),
        (with_header(arguments={"pp_size": 5000}), "the most is 16"),
        (with_header(arguments={"schedule_policy": "../../x"}), "main.kvi:1 is not a line"),
        (with_header(variables={"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "os.system"}), "main.kvi:1 is not a line"),
        (lambda text: text.replace('"length":40', '"length":40000000000'), "is not a line"),
        (lambda text: text.replace('"rid":"turn"', '"rid":[1]'), "is not a line"),
        (lambda text: text.replace('"like":0', '"like":99'), "is not a line"),
        (lambda text: text + "[]\n", "is not a line"),
    ],
)
def test_what_cannot_be_rerun_is_refused_in_one_line(edit, words, tmp_path):
    done = run("rerun", edited(tmp_path, edit))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and words in done.stderr


def test_an_unknown_message_says_from_where_it_cannot_be_exact(tmp_path):
    line = '{"type":"unknown","what":"UpdateWeightFromDiskReqInput","pass":99,"batch":12}\n'
    with open_recording(edited(tmp_path, lambda text: text + line)) as recorded:
        assert recorded.caveats == ["it may not be exact after batch 12, where UpdateWeightFromDiskReqInput came in"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((SESSION,), "SGLang is not installed here"),
        ((SESSION, "--sglang-path", FIXTURES), "is no copy of SGLang"),
        ((FIXTURES / "traces/lock_leak",), "has no .kvi file"),
        ((SESSION, "--break", "soon"), "`first` or `batch:N`"),
        ((SESSION, "--device", "tpu"), "is not a device"),
        ((STORED / "pause", "--device", "cuda"), "one GPU cannot hold several ranks"),
        ((SESSION, "--shrink", SESSION, "--force"), "inputs are never changed"),
        ((SESSION, "-o", SESSION / "again"), "inputs are never changed"),
        ((SESSION, "--pytest", SESSION / "main.kvi", "--force"), "inputs are never changed"),
        ((SESSION, "--shrink", STORED / "pause"), "holds a recording already"),
    ],
)
def test_bad_arguments_are_refused_in_one_line(arguments, words):
    done = run("rerun", *arguments)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and words in done.stderr


def test_an_analysis_passes_over_the_inputs_and_points_to_the_rerun():
    assert kvforensics.analyze(SESSION).coverage.blind_spots == ()
    assert f"kvforensics rerun {SESSION}" in run(SESSION).stdout
    assert "give its folder to `kvforensics rerun`" in run(SESSION / "main.kvi").stderr


def test_a_new_recording_replaces_the_inputs_too():
    assert [path.name for path in earlier_recording(SESSION, ())] == ["main.kvt", "main.kvi"]

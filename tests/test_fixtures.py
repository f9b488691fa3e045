"""Every fixture gives its expected result, and every stored format still opens."""

import json

import pytest
from support import EXPECTED, FIXTURES, gist

import kvforensics


def subset(wanted, got):
    return got and {key: got[key] for key in wanted or ()}


@pytest.mark.parametrize("name", EXPECTED)
def test_expected_result(name):
    wanted, result = EXPECTED[name], kvforensics.reproduce(FIXTURES / name, device="cpu").to_dict()
    assert wanted["made"]
    assert (result["verdict"], len(result["findings"])) == (wanted["verdict"], wanted["findings"])
    assert subset(wanted["first"], next(iter(result["findings"]), None)) == wanted["first"]
    assert subset(wanted["crash"], result["crash"]) == wanted["crash"]
    assert (result["replay"]["reproduced"], result["replay"]["confirmed"]) == (
        wanted["reproduced"],
        wanted["confirmed"],
    )
    assert result["coverage"]["malformed"] == 0
    if not result["findings"]:
        assert not any(rank["faults"] or rank["corruption"] for rank in result["replay"]["ranks"])


def test_every_fixture_has_an_expectation():
    found = {
        path.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("*/*") if path.parent.name not in ("v1", "v2")
    }
    assert found == set(EXPECTED)


def test_prefill_and_decode_groups_are_never_compared():
    analysis = kvforensics.analyze([FIXTURES / "stations/pair.P.log", FIXTURES / "stations/pair.D.log"])
    assert (analysis.verdict, len(analysis.boots)) == ("clean", 2)


def test_a_stored_table_of_version_1_opens_whole():
    events = kvforensics.read_events(FIXTURES / "v1/events.parquet")
    source = kvforensics.read_events(FIXTURES / "stations/double_free.log")
    assert events["text"].to_list() == source["text"].to_list()
    assert gist(kvforensics.analyze(events)) == gist(kvforensics.analyze(source))


def test_a_stored_trace_of_version_1_opens_whole():
    analysis = kvforensics.analyze(FIXTURES / "v1/trace.kvt")
    assert analysis.coverage.events == analysis.coverage.lines > 100
    assert [finding.kind for finding in analysis.findings] == ["leak"]


def keeps(stored, now):
    """Every stored field is still there, with a value of the same type."""
    if isinstance(stored, dict):
        return all(key in now and keeps(value, now[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return isinstance(now, list) and len(now) >= len(stored) and all(map(keeps, stored, now))
    return type(stored) is type(now)


def test_json_of_schema_1_keeps_its_fields():
    stored = json.loads((FIXTURES / "v1/replay.json").read_text())
    now = kvforensics.reproduce(FIXTURES / "stations/double_free.log", device="cpu").to_dict()
    assert now["schema"] == stored["schema"] == 1
    assert keeps(stored, now)
    assert not keeps(stored | {"gone": 1}, now)

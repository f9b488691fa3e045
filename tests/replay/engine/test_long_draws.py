"""A long draw stays one tensor, and must leave the engine as its ids would one by one."""

import gc
import weakref
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES, replay_facts

import kvforensics
from kvforensics.replay.engine import Engine, Layout, core

POOL = 24
DEEDS = st.tuples(st.sampled_from(["draw", "release", "release some", "finish", "audit"]), st.sampled_from("abc"))


def state_after(deeds, allocator, long_draw):
    engine, drawn, states = Engine(Layout(kv=POOL, allocator=allocator)), {}, []
    with mock.patch.object(core, "LONG_DRAW", long_draw):
        for (deed, rid), start in deeds:
            ids = [start, start + 1, start + 2]  # which may be another request's, or freed twice
            if deed == "draw" and set(ids).isdisjoint(id_ for own in drawn.get(rid, ()) for id_ in own):
                engine.draw("kv", rid, ids)
                drawn.setdefault(rid, []).append(ids)
            elif deed.startswith("release") and drawn.get(rid):
                own = drawn[rid].pop(start % len(drawn[rid]))
                engine.release("kv", rid, own if deed == "release" else own[1:])
                drawn[rid] += [] if deed == "release" else [own[:1]]
            elif deed == "finish":
                engine.finish(rid)
                drawn.pop(rid, None)
            elif deed == "audit":
                states.append(engine.audit())
    return states, engine.audit(), engine.corruption(), engine.forced


@pytest.mark.parametrize("allocator", ["freelist", "paged", "refcount"])
@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(DEEDS, st.integers(1, POOL - 2)), max_size=25))
def test_any_calls_leave_the_same_state(allocator, deeds):
    assert state_after(deeds, allocator, long_draw=2) == state_after(deeds, allocator, long_draw=POOL)


@pytest.mark.parametrize("name", ["kv_leak", "double_free", "healthy_pp2_page4"])
def test_a_recorded_server_replays_the_same(name, monkeypatch):
    events, facts = kvforensics.read_events(FIXTURES / "traces" / name), []
    for long_draw in (2, 10**6):
        monkeypatch.setattr(core, "LONG_DRAW", long_draw)
        replay = kvforensics.reproduce(events, device="cpu").replay
        facts.append((replay_facts(replay), replay.forced))
    assert facts[0] == facts[1]


def test_an_engines_tensors_go_with_it_and_wait_for_no_collection():
    engine = Engine(Layout(kv=POOL))
    engine.draw("kv", "a", 4)
    engine.insert("a", (1, 2, 3, 4), 4)
    tensors = [weakref.ref(engine.pools["kv"].buffer.data), *(weakref.ref(node.value) for node in engine.tree.nodes())]
    gc.disable()
    try:
        del engine
        assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()

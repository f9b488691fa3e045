"""A server that replaces a pool while it runs, as older builds of the fork do between two layouts."""

import copy

import pytest
from fake_server import SHARED, WARM_UP

import kvforensics


def run_and_swap(rig, name, replacement):
    """In the middle of a batch, so that requests draw from one object and release to another."""
    scheduler = rig.attach([WARM_UP, [("later", [*SHARED, 30])]])
    end = scheduler.end

    def swap_and_end(req):
        setattr(scheduler, name, replacement(getattr(scheduler, name)))
        scheduler.tree_cache.allocator = scheduler.token_to_kv_pool_allocator
        end(req)

    scheduler.end = swap_and_end
    scheduler.run_event_loop()
    return kvforensics.analyze(rig.traces)


@pytest.mark.parametrize("name", ["token_to_kv_pool_allocator", "req_to_token_pool", "tree_cache"])
def test_a_swap_leaves_batches_alone_and_no_finding(name, rig):
    analysis = run_and_swap(rig, name, copy.copy)
    assert (analysis.verdict, analysis.findings) == ("inconclusive", ())
    assert f"replaced its {name}" in " ".join(analysis.coverage.blind_spots)
    assert kvforensics.read_events(rig.traces).filter(kind="trace_batch").height == 8


def test_the_same_object_again_is_no_swap(rig):
    assert run_and_swap(rig, "req_to_token_pool", lambda pool: pool).verdict == "clean"

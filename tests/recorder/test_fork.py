"""The fork efschu/htsglang, whose classes have SGLang's names. These stand-ins have its shape, and none of its code."""

import pytest
import torch
from fake_server import SHARED, WARM_UP, WORK, functions_of

import kvforensics
from kvforensics.recorder import census
from kvforensics.recorder.silence import cure_for

LEAKY = [WARM_UP, [("culprit", [*SHARED, 40], "skips the free")]]


class KvRowCap:
    """Keeps the free ids above a limit off the free list."""

    def __init__(self, allocator, limit):
        self._withheld = torch.tensor([page for page in allocator.free_pages if page > limit])
        allocator.free_pages = [page for page in allocator.free_pages if page <= limit]
        allocator._free_listeners = [(lambda _: None, self._on_clear)]

    def _on_clear(self):
        pass


def fork(rig, work, **options):
    scheduler = rig.attach(work, **options)
    scheduler.kv_session_offload = None
    return scheduler


def after_each_batch(scheduler, act):
    serve = scheduler.run_batch
    scheduler.run_batch = lambda: (serve(), act())


def analysis_of(scheduler, rig):
    scheduler.run_event_loop()
    return kvforensics.analyze(rig.traces)


MARKS = {
    "package": lambda scheduler: setattr(type(scheduler), "__module__", "flliper.srt.managers.scheduler"),
    "scheduler": lambda scheduler: setattr(scheduler, "kv_session_offload", None),
    "allocator": lambda scheduler: setattr(scheduler.token_to_kv_pool_allocator, "register_free_listener", print),
}


@pytest.mark.parametrize("mark", MARKS)
def test_a_leak_is_named_and_only_suspected(mark, rig):
    scheduler = rig.attach(LEAKY)
    MARKS[mark](scheduler)
    [found] = analysis_of(scheduler, rig).findings
    assert (found.kind, found.rids, found.certainty) == ("leak", ("culprit",), "suspected")
    assert "htsglang" in found.blind_spot and "prepare_for_decode" in functions_of(found)["drawn"]


def test_a_healthy_run_is_clean(rig):
    analysis = analysis_of(fork(rig, WORK, hybrid=True), rig)
    assert analysis.verdict == "clean" and "no ledger, because of htsglang" in analysis.coverage.blind_spots[0]


def test_a_parked_request_is_not_lost(rig):
    assert analysis_of(fork(rig, [[("waits", SHARED, "is parked")]]), rig).findings == ()


def test_ids_that_are_withheld_are_free(rig):
    scheduler = fork(rig, [WARM_UP], hybrid=True)
    pages, slots = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool.mamba_allocator

    def withhold():
        pages._pdflip_kv_stage_cap = KvRowCap(pages, limit=20)  # known by two ways, and counted once
        slots._phase_withheld = torch.tensor([slots.free_slots.pop()])

    after_each_batch(scheduler, withhold)
    assert analysis_of(scheduler, rig).verdict == "clean"


def test_cached_pages_may_move_to_other_ids(rig):
    scheduler = fork(rig, [WARM_UP, [("later", [*SHARED, 10, 11, 12])]])
    allocator = scheduler.token_to_kv_pool_allocator

    def compact():
        [node] = scheduler.tree_cache.root_node.children.values()
        old, node.value = node.value, torch.tensor([allocator.free_pages.pop(0) for _ in node.value])
        allocator.free(old)

    after_each_batch(scheduler, compact)
    assert analysis_of(scheduler, rig).verdict == "clean"


def test_a_dormant_rank_is_not_read(rig):
    scheduler = fork(rig, LEAKY)
    scheduler.pdflip_dormant = True
    assert analysis_of(scheduler, rig).verdict == "inconclusive" and "census" not in rig.kinds()


def test_a_free_group_that_the_idle_pass_closes_is_no_leak(rig, monkeypatch):
    monkeypatch.setattr(census, "REST", 0)
    scheduler = fork(rig, [WARM_UP])
    allocator = scheduler.token_to_kv_pool_allocator
    allocator.reclaim_abandoned_free_group = allocator.free_group_end

    def leave_a_group_open():
        allocator.free_group_begin()
        allocator.free(allocator.alloc(2))
        allocator.is_not_in_free_group, allocator.free_group = False, allocator.group
        scheduler.on_idle()
        allocator.reclaim_abandoned_free_group()
        allocator.is_not_in_free_group = True

    after_each_batch(scheduler, leave_a_group_open)
    assert analysis_of(scheduler, rig).verdict == "clean" and "stray" not in rig.kinds()


@pytest.mark.parametrize("launcher", ["flliper.srt.pdflip.launcher", "sglang.srt.weg2.launcher"])
def test_the_cure_for_its_launcher_is_to_install(launcher):
    assert "install kvforensics beside SGLang" in cure_for(["python", "-m", launcher]).partition("fork's launcher")[2]

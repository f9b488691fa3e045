"""HiCache's host pool, behind a tree whose nodes cannot be listed. sglang_rig/ has the real one."""

from types import SimpleNamespace

import pytest
import torch
from fake_server import WARM_UP

import kvforensics
from kvforensics.recorder import census, host

PAGE = 4


class HostPool:
    page_size = logical_page_size = PAGE

    def __init__(self):
        self.free_slots, self.release_slots = torch.arange(8 * PAGE), []

    def available_size(self):
        return len(self.free_slots) + sum(map(len, self.release_slots))

    def alloc(self, count):
        drawn, self.free_slots = self.free_slots[:count], self.free_slots[count:]
        return drawn

    def free(self, locations):
        self.release_slots.append(locations)


class Core:
    def __init__(self):
        self.root, self.nodes = 0, {}  # each one's host locations, by its handle

    def root_node_handle(self):
        return self.root

    def collect_path_info(self, handles):
        return [self.nodes[handle] for handle in handles]

    def build_storage_backup_spec(self, handle, _):
        return None if self.nodes[handle] is None else SimpleNamespace(host_value=self.nodes[handle])


@pytest.fixture
def scheduler(rig, monkeypatch):
    monkeypatch.setattr(census, "REST", 0)
    scheduler = rig.attach([WARM_UP], size=64, page_size=PAGE, enable_hierarchical_cache=True)
    tree, pool = scheduler.tree_cache, type("MHATokenToKVPoolHost", (HostPool,), {})()
    tree.host_pool_group = SimpleNamespace(entries=[SimpleNamespace(host_pool=pool)])
    tree.tree_core, tree.components, tree.host_memory_mode, tree.enable_storage = Core(), ["FULL"], "cache", False
    tree.all_values_flatten = lambda: torch.cat([node.value for node in tree._nodes(tree.root_node)])
    return scheduler


def analysis_after(act, scheduler, rig):
    serve, tree = scheduler.run_batch, scheduler.tree_cache
    scheduler.run_batch = lambda: (serve(), act(tree.host_pool_group.entries[0].host_pool, tree.tree_core.nodes))
    scheduler.run_event_loop()
    return kvforensics.analyze(rig.traces)


def lose_a_page(pool, nodes):
    nodes[1] = pool.alloc(2 * PAGE)
    pool.alloc(PAGE)


def test_pages_of_nodes_that_were_split_or_evicted_are_in_place(scheduler, rig):
    def act(pool, nodes):
        nodes[1], nodes[2] = pool.alloc(3 * PAGE), None
        scheduler.on_idle()
        nodes[700], lower = nodes.pop(1).split([PAGE, 2 * PAGE])
        pool.free(lower)

    assert analysis_after(act, scheduler, rig).verdict == "clean" and "stray" not in rig.kinds()


def test_a_lost_page_is_suspected_and_has_no_request(scheduler, rig):
    [found] = analysis_after(lose_a_page, scheduler, rig).findings
    assert (found.kind, found.pool, found.certainty) == ("leak", "host", "suspected")
    assert (found.slots, found.amount, found.rids) == ((2,), PAGE, ())


def test_a_free_page_that_a_node_keeps_is_proven(scheduler, rig):
    def act(pool, nodes):
        nodes[1] = pool.alloc(PAGE)
        pool.free(nodes[1])

    [found] = analysis_after(act, scheduler, rig).findings
    assert (found.kind, found.pool, found.slots, found.certainty) == ("aliasing", "host", (0,), "proven")


OTHER_HOLDERS = {"enable_storage": True, "host_memory_mode": "buffer_only", "components": ["FULL", "MAMBA"]}


@pytest.mark.parametrize("name", OTHER_HOLDERS)
def test_a_pool_with_other_holders_is_left_alone(name, scheduler, rig):
    setattr(scheduler.tree_cache, name, OTHER_HOLDERS[name])
    assert analysis_after(lose_a_page, scheduler, rig).verdict == "clean"
    assert "host" not in kvforensics.read_events(rig.traces)["pool"]


def test_counting_ends_when_storage_is_attached(scheduler, rig):
    def act(pool, nodes):
        scheduler.on_idle()
        scheduler.tree_cache.enable_storage = True
        lose_a_page(pool, nodes)

    assert analysis_after(act, scheduler, rig).findings == ()


def test_a_locked_node_carries_the_search_past_many_that_died():
    core, far = Core(), 3 * host.LOOKAHEAD
    nodes = host.Nodes(core)
    core.nodes = {far + 1: "after the locked one"}
    nodes.note(far)
    assert nodes.host_locations() == nodes.host_locations() == ["after the locked one"]
    core.root, core.nodes = 9 * far, {9 * far + 1: "after a flush"}
    assert nodes.host_locations() == ["after a flush"]

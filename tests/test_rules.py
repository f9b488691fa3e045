"""The rules of evidence, as pairs: what shows a fault, and what only looks like one."""

import pytest
from support import BOOT, admit, extent, log, prefill, raises

import kvforensics


def one_rank(*lines, whole=True):
    """`batch` stands for the next EXTENT."""
    numbers = iter(range(1 if whole else 50, 999))
    messages = (extent(next(numbers), ("z", 0, 8)) if line == "batch" else line for line in ("batch", *lines))
    return log(*(f"TP0 | {message}" for message in messages))


def kinds(analysis):
    return [(finding.kind, finding.certainty) for finding in analysis.findings]


ALIAS, SUSPECT = [("aliasing", "proven")], [("aliasing", "suspected")]
TRAILS = {
    "the first holder speaks again": (["alloc a 7", "alloc b 7", "free a 7"], ALIAS),
    "the first holder never does": (["alloc a 7", "alloc b 7"], SUSPECT),
    "the first holder was moved": (["alloc a 7", "alloc b 7", "free a 3"], []),
    "its 2nd free is hidden": (["alloc a 3", "free a 3", "alloc a 7", "alloc b 7", "free b 7", "relinquish a 7"], []),
    "a twin spent the key": (["alloc pdflip-24-10 3", "free pdflip-24-10 3", "alloc pdflip-24-10 7", "alloc b 7"], []),
    "its own slot as its buffer": (["alloc a 7", "alloc_pingpong a 5", "donate a 5 new=7", "free a 7"], ALIAS),
    "an eviction is silent": (["alloc a 7", "relinquish a 7", "alloc b 7", "free b 7"], []),
    "a provisional slot may go in silence": (["alloc_cow a 7", "alloc b 7", "free b 7", "first_state a 7"], []),
    "a batch was rolled back": (["alloc a 7", "mamba state slot pool exhausted occurrence=1", "alloc b 7"], []),
    "a flush frees all": (["alloc a 7", "Reset HybridReqToTokenPool", "alloc b 7"], []),
    "the tree backs up a live slot": (["alloc a 7", "batch", "backup node4 7", "batch", "free a 7"], ALIAS),
    "the backup is part of the insert": (["alloc a 7", "batch", "backup node4 7", "relinquish a 7"], []),
    "cached and then freed": (["alloc a 7", "relinquish a 7", "free a 7"], ALIAS),
    "draws were hidden": (
        ["alloc_cow a 7", "give_back a 7", "give_back a 7", extent(2, ("a", 0, 8)), "free a 7", "free b 2"], []),
    "a donation was de-duplicated": (
        ["alloc_pingpong a 1,2", "donate a 1 new=3", "batch", "backup node4 3", "batch", "free_pingpong a 3,2"], []),
    "other buffer slots were released": (
        ["alloc_pingpong a 27", "free_pingpong a 9 keep_idx=None buf=[9]"], [("leak", "suspected")]),
    "no give_back before another slot": (
        ["give_back c 1", "alloc_cow a 7", "batch", "first_state a 5"], [("leak", "suspected")]),
    "held at the end": (["alloc a 7", "alloc_cow b 8"], []),
}  # fmt: skip


@pytest.mark.parametrize("name", TRAILS)
def test_trail(name, analyze):
    lines, wanted = TRAILS[name]
    assert kinds(analyze(one_rank(*lines))) == wanted


def test_spent_keys_are_unknown_without_the_start(analyze):
    assert kinds(analyze(one_rank("alloc a 7", "alloc b 7", whole=False))) == []


@pytest.mark.parametrize(("start", "wanted"), [(0, []), (8, ALIAS)])
def test_after_a_cut_a_request_planned_again_may_have_been_rolled_back(start, wanted, analyze):
    lines = [extent(50, ("a", 0, 8)), "alloc a 7", extent(51, ("a", start, 8), ("b", 0, 8)), "alloc b 7", "free a 7"]
    assert kinds(analyze(log(*(f"TP0 | {line}" for line in lines)))) == wanted


def idle_check(rank, slots):
    full = "ValueError: pool memory leak detected! [full] total=9, available=9, evictable=0, withheld=0"
    row = f"[mamba] total=30, available={30 - len(slots)}, evictable=0, withheld=0, leaked_mamba_pages={set(slots)}"
    return log(*raises(rank, full, row))


@pytest.mark.parametrize(
    ("lines", "rids", "owner_certainty"),
    [
        (["alloc a 7"], ("a" * 12,), "proven"),
        (["alloc_cow a 7"], ("a" * 12,), "suspected"),
        (["alloc a 3", "free a 3", "alloc a 7"], ("a" * 12,), "suspected"),
        (["alloc a 7", "free a 7"], (), None),
        (["alloc a 7", "relinquish a 7"], (), None),
        (["alloc a 7", "#924D CAP REACHED: 1 station event(s)"], (), None),
    ],
)
def test_the_owner_of_a_leaked_slot(lines, rids, owner_certainty, analyze):
    [found] = analyze(one_rank(*lines) + idle_check("TP0", [7])).findings
    assert (found.certainty, found.slots, found.rids, found.owner_certainty) == ("proven", (7,), rids, owner_certainty)


def test_a_slot_freed_again_after_another_request_drew_it(analyze):
    guard = "#924 MAMBA SLOT DOUBLE FREE: slot(s) [7] are already on the free list"
    text = one_rank("alloc_cow a 7", "give_back a 7", "alloc b 7", "free b 7", "free a 7", guard)
    [found] = analyze(text).findings
    assert (found.kind, found.detail, found.rids) == ("double_free", "recycled", ("a" * 12,))


def shown(analysis):
    return [(f.kind, f.detail, f.certainty, f.slots, f.rids[:1]) for f in analysis.findings]


A, OTHERS = ("a" * 12,), extent(2, ("z", 0, 8))
SECOND_RELEASES = {
    "freed a batch later": (["relinquish a 7", OTHERS, "free a 7"], [("aliasing", None, "proven", (7,), A)]),
    "admitted again first": (["relinquish a 7", extent(2, ("a", 0, 8)), "free a 7"], []),
    "cached after its free": (["free a 7", "relinquish a 7"], [("aliasing", None, "proven", (7,), A)]),
    "recycled": (["give_back a 7", "alloc b 7", OTHERS, "free a 7", "free b 7"],
                 [("double_free", "recycled", "proven", (7,), A)]),
    "a kept slot is freed": (["free a 7", "free_pingpong a 1,2 keep_idx=0 buf=[1, 2]"],
                             [("aliasing", None, "suspected", (1,), A)]),
    "it copies its own slot": (["first_state a 7 cow_src=[7]"], [("aliasing", None, "suspected", (7,), A)]),
    "named in a later pass": (["alloc_cow b 3", "first_state b 3 cow_src=[7]", "free a 7"],
                              [("aliasing", None, "proven", (7,), A)]),
    "evicted for this pass": (["first_state b 3 cow_src=[7]", "free a 7"], []),
}  # fmt: skip


@pytest.mark.parametrize("name", SECOND_RELEASES)
def test_what_follows_a_draw(name, write):
    lines, wanted = SECOND_RELEASES[name]
    result = kvforensics.reproduce(write(one_rank("alloc a 7", *lines)), device="cpu")
    assert shown(result.analysis) == wanted
    assert result.replay.reproduced is (True if wanted and wanted[0][2] == "proven" else None)


def test_both_slots_of_a_buffer_are_one_leak_also_where_a_trail_stopped(analyze):
    lines = [f"TP0,TP1 | {BOOT}", "TP0,TP1 | alloc_pingpong a 6,7", "TP1 | #924D CAP REACHED: 1 station event(s)"]
    [found] = analyze(log(*lines) + idle_check("TP0", [6, 7]) + idle_check("TP1", [6, 7])).findings
    assert (found.slots, found.amount, found.ranks, found.rids) == ((6, 7), 2, ("TP0", "TP1"), A)


def test_one_ranks_idle_check_is_no_difference_between_equal_ledgers(write):
    path = write(log(f"TP0,TP1 | {BOOT}", "TP0,TP1 | alloc a 7") + idle_check("TP0", [7]))
    assert (kvforensics.analyze(path).verdict, kvforensics.diff(path).exit_code) == ("defect", 0)


def test_no_owner_is_proven_across_lines_left_out(analyze):
    text = one_rank("alloc a 7") + "... (400 lines omitted) ...\n" + idle_check("TP0", [7])
    assert analyze(text).findings[0].owner_certainty == "suspected"


def test_the_switch_is_named_when_the_trail_is_off(analyze):
    assert "SGLANG_MAMBA_SLOT_TRAIL=1" in analyze(log(f"TP0,TP1 | {extent(1)}")).coverage.blind_spots[0]


def launched(ranks, n, rid, start=0, rows=8, fwd=None, slot=0):
    return [
        f"{ranks} | {extent(n, (rid, start, rows))}",
        f"{ranks} | {admit(n - 1 if fwd is None else fwd, rid, rows, slot)}",
    ]


def details(analysis):
    return [(finding.detail, finding.certainty) for finding in analysis.findings]


@pytest.mark.parametrize(
    ("other", "detail"),
    [({"rid": "c"}, "rid"), ({"start": 4}, "start"), ({"rows": 4}, "width"), ({"slot": 1}, "microbatch")],
)
def test_splits(other, detail, analyze):
    lines = [*launched("PP0,PP1", 1, "a"), *launched("PP0", 2, "b"), *launched("PP1", 2, **{"rid": "b"} | other)]
    assert details(analyze(log(*lines))) == [(detail, "proven")]


def test_a_plan_discarded_on_one_stage_offsets_nothing(analyze):
    void = [f"PP1 | {extent(2, ('x', 0, 5))}", "PP1 | #797d PP-ADMISSION own pass voided on slot 1: x"]
    analysis = analyze(
        log(*launched("PP0,PP1", 1, "a"), *void, *launched("PP0", 2, "b"), *launched("PP1", 3, "b", fwd=1))
    )
    assert (analysis.verdict, analysis.coverage.steps_agreed) == ("clean", 2)


@pytest.mark.parametrize(("waiting", "wanted"), [("x", []), ("y", [("rid", "proven")])])
def test_a_stage_may_end_the_log_on_a_plan_that_its_peer_dropped(waiting, wanted, analyze):
    plans = [
        f"PP0 | {extent(2, ('x', 0, 5))}",
        f"PP0 | {extent(3, ('b', 0, 5))}",
        f"PP1 | {extent(2, (waiting, 0, 5))}",
    ]
    assert details(analyze(log(*launched("PP0,PP1", 1, "a"), *plans))) == wanted


@pytest.mark.parametrize(("ranks", "wanted"), [("TP0,TP1", []), ("TP1", [("missing_batch", "suspected")])])
def test_behind_the_throttle_the_trail_shows_a_missing_batch(ranks, wanted, analyze):
    steps = [f"TP0,TP1 | {extent(n, ('z', 8 * n, 8))}" for n in (*range(1, 401), 448)]
    assert details(analyze(log(*steps, "TP0,TP1 | alloc a 1", f"{ranks} | alloc b 2", "TP0 +300 | alive"))) == wanted


def test_a_pass_launched_upstream_and_dropped_is_realigned(analyze):
    void = [*launched("PP0", 2, "x"), f"PP1 | {extent(2, ('x', 0, 8))}", "PP1 | #797d PP-ADMISSION own pass voided"]
    after = [
        line
        for n, rid in enumerate("bcde", 3)
        for line in (*launched("PP0", n, rid), *launched("PP1", n, rid, fwd=n - 2))
    ]
    assert analyze(log(*launched("PP0,PP1", 1, "a"), *void, *after)).verdict == "clean"


@pytest.mark.parametrize(
    ("ending", "wanted"),
    [
        (["PP1 +30 | alive"], []),
        (["PP1 +90 | alive"], [("missing_batch", "suspected")]),
        ([*raises("PP1", "KeyError: 1"), "PP0 +90 | alive"], []),
    ],
)
def test_a_step_that_a_rank_lacks(ending, wanted, analyze):
    assert details(analyze(log(*launched("PP0,PP1", 1, "a"), *launched("PP0", 2, "b"), *ending))) == wanted


def test_a_void_does_not_hide_a_split_that_the_ranks_recover_from(analyze):
    void = [f"PP0,PP1 | {extent(1, ('x', 0, 5))}", "PP0,PP1 | #797d PP-ADMISSION own pass voided"]
    split = [*launched("PP0", 2, "a", 4, 4, fwd=0), *launched("PP1", 2, "a", 0, 8, fwd=0)]
    after = [line for n, rid in enumerate("bcde", 3) for line in launched("PP0,PP1", n, rid, fwd=n - 2)]
    assert details(analyze(log(*void, *split, *after))) == [("start", "proven")]


@pytest.mark.parametrize(
    ("agreed", "theirs", "wanted"),
    [(1, (0, 8), [("start", "proven")]), (0, (0, 8), [("start", "suspected")]), (1, (8, 4), [])],
)
def test_a_short_excerpt_tells_a_split_from_the_next_chunk(agreed, theirs, wanted, analyze):
    split = [f"PP0 | {extent(95, ('b', 4, 4))}", f"PP1 | {extent(95, ('b', *theirs))}"]
    analysis = analyze(log(*[f"PP0,PP1 | {extent(94, ('a', 0, 8))}"] * agreed, *split))
    assert details(analysis) == wanted
    assert wanted or "One step differs" in analysis.coverage.blind_spots[0]


def test_lines_left_out_are_no_missing_batch_and_hide_no_split(analyze):
    def stages(first, second):
        return [*(f"PP0 | {prefill(n)}" for n in first), *(f"PP1 | {prefill(n)}" for n in second)]

    head, tail = [f"PP0,PP1 | {BOOT}", *stages(range(1, 9), range(1, 8))], stages(range(30, 40), range(29, 40))
    assert analyze(log(*head, "...", *tail)).verdict == "clean"
    assert details(analyze(log(*head, f"PP1 | {prefill(99)}", "...", *tail))) == [("width", "proven")]
    assert details(analyze(log(*head, "PP0 +600 | alive", *tail[:2], *tail[10:12]))) == [("width", "suspected")]


def test_a_node_that_hangs_ends_its_own_file(write):
    batches = [f"PP0,PP1 | {BOOT}", f"PP0,PP1 | {prefill(1)}", f"PP0 | {prefill(2)}"]
    lines = log(*batches, "PP0 +300 | Watchdog timeout (self.watchdog_timeout=300)").splitlines(keepends=True)
    files = [write("".join(line for line in lines if rank in line), rank) for rank in ("PP0", "PP1")]
    assert details(kvforensics.analyze(files)) == [("missing_batch", "suspected")]


def test_a_collectives_timeout_has_a_clock_of_its_own(analyze):
    timeout = "[rank1]:[E904 22:00:00.1 ProcessGroupNCCL.cpp:6] [Rank 1] Watchdog caught collective operation timeout"
    analysis = analyze(log(f"PP0,PP1 | {BOOT}", f"PP0,PP1 | {prefill(1)}", f"PP0 | {prefill(2)}", timeout))
    assert (details(analysis), analysis.crash.time.hour) == ([("missing_batch", "suspected")], 22)


def test_tp_ranks_compare_on_their_busy_checks(analyze):
    busy = "[Mem Check (BUSY)] available_size={}, evictable_size={}, protected_size=0, uncached_size=0".format
    text = log(f"TP0,TP1 | {BOOT}", f"TP0,TP1 | {busy(9, 1)}", f"TP0 | {busy(8, 2)}", f"TP1 | {busy(10, 0)}")
    assert details(analyze(text)) == [("ledger", "proven")]


def test_ranks_of_different_boots_are_not_compared(write, analyze):
    early = log(f"PP0 | {BOOT}", f"PP0 | {prefill(1)}")
    late = log(f"PP1 +400 | {BOOT}", f"PP1 | {prefill(2)}")
    assert len(kvforensics.analyze([write(early, "node0"), write(late, "node1")]).boots) == 2
    assert details(analyze(log(*launched("PP0", 5, "a"), "PP1 +4000 | alive", *launched("PP1", 5, "b")))) == []


def test_files_of_ranks_joined_by_cat(analyze):
    def two_boots(rank, last):
        return log(*(f"{rank} +{line}" for n in (1, last) for line in (f"900 | {BOOT}", f"1 | {prefill(n)}")))

    analysis = analyze(two_boots("PP0", 2) + two_boots("PP1", 3))
    assert (len(analysis.boots), [(f.boot, f.detail) for f in analysis.findings]) == (2, [(2, "width")])


def test_the_short_ledger_form_counts_its_set(analyze):
    row = "[mamba] total=30, available=4, evictable=22, withheld=0, leaked_mamba_pages={7}"
    assert analyze(log(*raises("TP0", f"ValueError: pool memory leak detected! {row}"))).findings[0].amount == 1


def test_a_guards_traceback_is_no_second_finding(analyze):
    guard = "TP1 | #924 MAMBA SLOT DOUBLE FREE: slot(s) [7] are already on the free list"
    echo = ["Traceback (most recent call last):", "MambaSlotDoubleFree: mamba slot(s) [7] were already free; x"]
    assert [f.ranks for f in analyze(log(guard, *echo, f"TP1 | {prefill(1)}")).findings] == [("TP1",)]


def test_a_rank_that_goes_on_proves_the_batch_missing(analyze):
    ours = [f"PP0 | {prefill(tokens)}" for tokens in range(1, 9)]
    theirs = [f"PP1 | {prefill(tokens)}" for tokens in range(1, 9) if tokens != 3]
    assert details(analyze(log(f"PP0,PP1 | {BOOT}", *ours, *theirs))) == [("missing_batch", "proven")]


def test_stock_stages_line_up_in_mid_stream(analyze):
    ours = [f"PP0 | {prefill(tokens)}" for tokens in range(5, 20)]
    theirs = [f"PP1 | {prefill(tokens, cached=4 if tokens == 15 else 0)}" for tokens in range(1, 17)]
    assert analyze(log(*ours, *theirs[:-2])).verdict == "clean"
    assert details(analyze(log(*ours, *theirs))) == [("start", "proven")]


def test_dp_replicas_are_never_compared(analyze):
    lines = [f"DP0 PP0,DP0 PP1 | {prefill(5)}", f"DP1 PP0,DP1 PP1 | {prefill(9)}"]
    assert analyze(log(f"DP0 PP0 | {BOOT}", *lines)).verdict == "clean"


def test_a_request_queued_on_followers_only_comes_before_the_split(analyze):
    probe = "PP1 | #969C READMIT-PREFETCH n=1 rid=HEALTH_C population=queue verdict=issued"
    agreed = [line for n in range(2, 9) for line in launched("PP0,PP1", n, "a", start=8 * n)]
    text = log(*launched("PP0,PP1", 1, "a"), probe, *agreed, *launched("PP0", 9, "b"), *launched("PP1", 9, "c"))
    assert [(f.rids[0], f.caused_by) for f in analyze(text).findings] == [("HEALTH_C", None), ("b" * 8, 0)]


@pytest.mark.parametrize(("wait", "found"), [(5, []), (130, [("missing_batch", "suspected")])])
def test_a_rank_that_never_plans_the_first_batch(wait, found, analyze):
    lines = [f"TP0,TP1 | {BOOT}", f"TP0 | {extent(1, ('a', 0, 8))}", f"TP0,TP1 +{wait} | still here"]
    assert details(analyze(log(*lines))) == found


@pytest.mark.parametrize(("theirs", "verdict"), [("a", "inconclusive"), ("b", "defect")])
def test_probes_on_the_first_stage_are_no_split(theirs, verdict, analyze):
    ours = (f"PP0 | {extent(n, (rid, 0, 8))}" for n, rid in enumerate("pqa", 1))
    assert analyze(log(f"PP0,PP1 | {BOOT}", *ours, f"PP1 | {extent(1, (theirs, 0, 8))}")).verdict == verdict


@pytest.mark.parametrize("voided", [True, False])
def test_a_launched_pass_that_was_voided_just_before_the_end_is_no_split(voided, analyze):
    void = ["PP0 | #791b PP-ADMISSION void output on slot 0: parked=zzzzzzzz"] * voided
    lines = [*launched("PP0,PP1", 1, "a"), *launched("PP0", 2, "z"), *void, *launched("PP0", 3, "y")]
    assert details(analyze(log(*lines, *launched("PP1", 2, "y")))) == ([] if voided else [("rid", "proven")])


def census(walked=50, protected=0):
    counts = f"tracked_evictable=50 recomputed_evictable={walked} tracked_protected={protected}"
    return f"TP0 | TREE CENSUS nodes=2 | FULL: {counts} recomputed_protected={protected} | held=[]"


SHORT_ROW = "pool memory leak detected! [full] total=100, available={}, evictable=50, withheld=0"


@pytest.mark.parametrize(("walked", "certainty"), [(50, "proven"), (90, "suspected")])
def test_tokens_that_the_census_finds_in_the_tree_are_no_proven_leak(walked, certainty, analyze):
    assert kinds(analyze(log(census(walked), f"TP0 | {SHORT_ROW.format(10)}"))) == [("leak", certainty)]


@pytest.mark.parametrize(("later", "surplus"), [(0, True), (100, False)])
def test_a_census_counts_for_its_own_check_alone(later, surplus, analyze):
    found = kinds(analyze(log(census(protected=40), f"TP0 +{later} | {SHORT_ROW.format(50)}")))
    assert (("surplus", "proven") in found) == surplus


def test_a_census_with_no_message_is_not_clean(analyze):
    agreed = f"TP0,TP1 | {extent(1, ('a', 0, 8))}"
    assert (analyze(log(agreed)).verdict, analyze(log(agreed, census())).verdict) == ("clean", "inconclusive")


@pytest.mark.parametrize(("pages", "certainty"), [("None", "suspected"), ("{3, 4}", "proven")])
def test_a_short_kv_row_beside_another_leak_may_be_sessions(pages, certainty, analyze):
    mamba = "[mamba] total=9, available=8, evictable=0, withheld=0, "
    mamba += f"leaked_full_pages={pages}, leaked_mamba_pages={{7}}"
    found = analyze(log(census(), f"TP0 | {SHORT_ROW.format(48)}", mamba)).findings
    assert {f.pool: f.certainty for f in found} == {"kv": certainty, "mamba": "proven"}

"""Errors that a server logs and outlives, and routine lines that hide a hang."""

import pytest
from support import BOOT, SERVED, log, prefill, raises

LOGGED = "PP0 +1 | Error loading the adapter"
SIGQUIT = " +{} | Received sigquit from a child process. It usually means the child failed.".format
CHECK = " +50 | Health check failed. Server couldn't get a response"
STATUS = ' | INFO:     127.0.0.1:4100 - "GET /health HTTP/1.1" 503 Service Unavailable'
ANSWER = ' +{} | INFO:     127.0.0.1:4100 - "POST /generate HTTP/1.1" 200 OK'.format
SOFT = "PP0,PP1 +100 | Scheduler watchdog timeout (self.watchdog_timeout=100, self.soft=True)"
EXITED = " | Subprocess scheduler_0 (pid=7) crashed with exit code {}.".format
DECODED = "PP0,PP1 | Decode batch, #running-req: 1, #token: 9, token usage: 0.1, #queue-req: 0"
DRAINS = " +{} | Gracefully exiting... Remaining number of requests {}.".format
READY = " | The server is fired up and ready to roll!"
LOST = "RuntimeError: Connection reset by peer"
BATCH = f"PP0,PP1 +1 | {prefill(6)}"


def traceback(*functions, error="ValueError: no such adapter"):
    frames = [f'  File "/opt/sglang/srt/managers/tp_worker.py", line 9, in {function}' for function in functions]
    return ["Traceback (most recent call last):", *frames, error]


CAUGHT = [LOGGED, *traceback("load_lora", "read")]
IN_DYNAMOS_HANDLER = '  File "/opt/dynamo/sglang/request_handlers/llm/prefill_handler.py", line 9, in generate'
ENDINGS = {
    "one request fails under Dynamo": ([CAUGHT[1], IN_DYNAMOS_HANDLER, *CAUGHT[2:]], "unknown"),
    "caught and logged": (CAUGHT, "unknown"),
    "with its header on the logger's line": ([f"{LOGGED}: {CAUGHT[1]}", *CAUGHT[2:]], "unknown"),
    "out of memory, and caught": ([LOGGED, *traceback("load", error="torch.OutOfMemoryError: no room")], "unknown"),
    "caught, and then ready": ([*CAUGHT, READY], "alive"),
    "one of two servers dies, and the other is ready": ([*traceback("<module>", "bind"), READY], "unknown"),
    "cut short, under a line that does not complain": (["PP0 | Opened the adapter", *CAUGHT[2:]], "died"),
    "an old release's header": (["PP0 | Exception in ControllerSingle:", *CAUGHT[1:]], "died"),
    "a logger's word of a kill": ([" | Error: the scheduler was killed by signal 9"], "died"),
    "and of a helper's": ([" | Failed to load video: ffmpeg was killed by signal 9"], "unknown"),
    "caught, and then the server is ended": ([*CAUGHT, SIGQUIT(1)], "died"),
    "uncaught, under a line by chance": ([LOGGED, *traceback("_bootstrap", "read")], "died"),
    "under no logger's line": (traceback("load_lora", "read"), "died"),
    "in an asyncio callback": (["Exception in callback f()", *traceback("_run")], "unknown"),
    "an orderly exit": (traceback("print_exception_wrapper", error="SystemExit: 0"), "unknown"),
    "a device's error in a logged message": (["PP0 | Failed to decode: CUDA error: out of memory"], "unknown"),
    "a device's error on its own": (["CUDA error: out of memory"], "died"),
    "a header in a model's output": (["Scheduler hit an exception: boom", f"PP0,PP1 +600 | {prefill(6)}"], "alive"),
    "orphans serve on": (["run.sh: line 3: 811 Killed python3 -m sglang.launch_server", BATCH], "unknown"),
    "streams are answered with no batch": ([DECODED, ANSWER(200)], "unknown"),
    "a slow answer, where no decode is logged": ([ANSWER(200)], "alive"),
    "a slow answer": ([DECODED, ANSWER(100)], "alive"),
    "checks fail while batches run": ([CHECK, BATCH] * 4, "unknown"),
    "and then one request is answered": ([*[CHECK, BATCH] * 4, ANSWER(1)], "alive"),
    "two checks print four lines": ([CHECK, STATUS, CHECK.replace("50", "90"), STATUS], "unknown"),
    "a soft watchdog fires twice": ([SOFT] * 2, "unknown"),
    "a soft watchdog keeps firing": ([SOFT] * 3, "died"),
    "and then batches run": ([*[SOFT] * 3, BATCH], "alive"),
    "and then the server is ready": ([*[SOFT] * 3, READY], "unknown"),
    "and then an embedding is answered": ([*[SOFT] * 3, ANSWER(9)], "alive"),
    "and then a weight update ends": ([*[SOFT] * 3, "PP0,PP1 | Cache flushed successfully!"], "unknown"),
    "a stop finds old requests": ([DRAINS(200, 5)], "unknown"),
    "a stop finds one that then ends": ([DRAINS(200, 1), DRAINS(5, 0)], "stopped"),
    "several tokenizer workers are stopped": ([" | INFO:     Received SIGTERM, exiting."], "stopped"),
    "a stop finds none": ([DRAINS(200, 0)], "stopped"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_ending(name, analyze):
    lines, ending = ENDINGS[name]
    assert analyze(log(*SERVED, *lines)).boots[0].ending == ending


def test_a_decode_servers_short_requests_print_no_batch(analyze):
    arguments = " | server_args=ServerArgs(disaggregation_mode='decode')"
    assert analyze(log(arguments, *SERVED, DECODED, ANSWER(200))).boots[0].ending == "alive"


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ([*raises("PP1 +2", "torch.OutOfMemoryError: no room"), SIGQUIT(0)], "device_oom"),
        ([SIGQUIT(600)], "peer_lost"),
        ([*raises("PP0", LOST), SIGQUIT(0)], "peer_lost"),
        ([*raises("PP1", LOST), EXITED(-9)], "exception"),
        ([*raises("PP1", LOST), " +6" + EXITED(-9)], "exception"),
        (["PP1 | Error loading the adapter", *CAUGHT[1:], *raises("PP0", LOST)], "peer_lost"),
        ([CHECK] * 3, "hang"),
    ],
)
def test_a_logged_error_does_not_take_the_blame_for_a_later_death(later, cause, analyze):
    crash = analyze(log(*SERVED, *CAUGHT, *later)).crash
    assert crash.cause == cause and "adapter" not in crash.error
    assert "An earlier error: ValueError: no such adapter" in [line.says for line in crash.lead_up]


@pytest.mark.parametrize("later", [[EXITED(1)], raises("PP1", LOST), [*raises("PP1 +1", LOST), EXITED(1)]])
def test_a_logged_error_is_the_crash_if_its_process_exits_at_once(later, analyze):
    assert analyze(log(*SERVED, *CAUGHT, *later)).crash.error == "ValueError: no such adapter"


@pytest.mark.parametrize("later", [[EXITED(1)], raises("PP1", LOST)])
def test_the_web_servers_logged_error_ends_no_rank(later, analyze):
    assert "adapter" not in analyze(log(*SERVED, " | Error in a tool call", *CAUGHT[1:], *later)).crash.error


def test_an_error_that_is_long_past_did_not_lead_up_to_the_crash(analyze):
    crash = analyze(log(*SERVED, *CAUGHT, BATCH, *raises("PP0 +600", "KeyError: 1"))).crash
    assert not any("adapter" in line.says for line in crash.lead_up)


def test_an_error_that_is_logged_and_raised_again_is_told_once(analyze):
    crash = analyze(log(*SERVED, *CAUGHT, *raises("PP0 +1", CAUGHT[-1]))).crash
    assert crash.error == CAUGHT[-1] and "An earlier error" not in str(crash.lead_up)


def test_the_web_servers_failed_start_is_the_crash_only_if_no_child_died(analyze):
    stack = [
        " +1 | ERROR:    Traceback (most recent call last):",
        '  File "/lib/site-packages/starlette/routing.py", line 9, in lifespan',
        '  File "/opt/sglang/srt/entrypoints/http_server.py", line 9, in lifespan',
        "AttributeError: no server_args",
    ]
    assert analyze(log(f"TP0 | {BOOT}", *stack)).crash.error == "AttributeError: no server_args"
    assert analyze(log(f"TP0 | {BOOT}", EXITED(-9), *stack)).crash.detail == "killed"


@pytest.mark.parametrize(("size", "is_named"), [(2, True), (4, False)])
def test_the_one_rank_that_lost_no_peer_is_pointed_to_if_no_rank_is_missing(size, is_named, analyze):
    arguments = f" | server_args=ServerArgs(tp_size=1, pp_size={size})"
    crash = analyze(log(arguments, *SERVED, *raises("PP0", LOST))).crash
    assert crash.origin == () and ("Only PP1 reported no error" in crash.explanation) == is_named


def test_what_a_watchdog_did_is_no_part_of_what_led_up_to_it(analyze):
    fired = ("PP0 +300 | All pyspy dump attempts failed", "PP0 | Scheduler watchdog timeout (self.soft=False)")
    assert not any("pyspy" in line.text for line in analyze(log(*SERVED, *fired)).crash.lead_up)


def test_a_parents_word_of_a_dead_rank_is_not_the_parents_failure(analyze):
    crash = analyze("Error: Rank 0 scheduler is dead. Exit code: -6\n").crash
    assert (crash.detail, crash.origin) == ("native_crash", ())


def test_a_refused_flush_is_cited_above_the_error_that_it_causes(analyze):
    refusal = "Cache not flushed because there are pending requests. #queue-req: 0, #running-req: 7"
    crash = analyze(log(*SERVED, f"PP0 | {refusal}", *raises("PP0", "AssertionError"))).crash
    assert crash.lead_up[-1].says == "A flush was refused, as requests were pending"

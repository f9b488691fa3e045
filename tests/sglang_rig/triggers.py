"""Traffic that uses a feature of SGLang or brings out one of its real bugs, over HTTP alone."""

import contextlib
import http.client
import json
import os
import random
import threading
import time

ADMIN_KEY = "rig"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}


@contextlib.contextmanager
def exchange(port, route, body, timeout, method="POST"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        connection.request(method, route, json.dumps(body), HEADERS)
        yield connection.getresponse()


def post(port, route, body):
    """The status, or None if the server is down."""
    try:
        with exchange(port, route, body, timeout=30) as response:
            return response.status
    except (OSError, http.client.HTTPException):
        return None


class Generation:
    def __init__(self, port, body):
        self.has_begun, self.is_over, self.was_answered = threading.Event(), threading.Event(), False
        threading.Thread(target=self._stream, args=(port, body), daemon=True).start()

    def _stream(self, port, body):
        with contextlib.suppress(OSError, http.client.HTTPException), exchange(port, "/generate", body, 600) as stream:
            for chunk in stream:
                self.has_begun.set()
                self.was_answered |= b'"finish_reason":{' in chunk.replace(b" ", b"") or b'"error"' in chunk
        self.has_begun.set()
        self.is_over.set()


class Client:
    def __init__(self, port, fields):
        self.port, self.fields, self.generations = port, fields, {}

    def control(self, route, **body):
        return post(self.port, f"/{route}", body)

    def sleep_before_each_batch(self, seconds):
        self.control("slow_down", forward_sleep_time=seconds)

    def open_streaming_session(self, name):
        """Returns the fields of its turns."""
        self.control("open_session", session_id=name, capacity_of_str_len=1000, streaming=True)
        return {"session_params": {"id": name}}

    def generate(self, rid, prompt, length, new_tokens, ignore_eos=True, sampling=(), **fields):
        """Returns at once. Prompts of one name begin alike."""
        tokens = random.Random(prompt).choices(range(100, 500), k=length)
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": ignore_eos, **dict(sampling)}
        body = {"rid": rid, "input_ids": tokens, "sampling_params": sampling, "stream": True} | self.fields | fields
        self.generations[rid] = Generation(self.port, body)
        return self.generations[rid]

    def unanswered(self, patience):
        deadline = time.monotonic() + patience
        for generation in self.generations.values():
            generation.is_over.wait(max(deadline - time.monotonic(), 0))
        return [rid for rid, generation in self.generations.items() if not generation.was_answered]


def session_turn_times_out(client):
    """The turn finds a state to copy, and then waits behind a request that fills the pool."""
    client.generate("earlier", "chat", 40, 1).is_over.wait(60)
    client.control("open_session", session_id="chat", capacity_of_str_len=1000)
    client.sleep_before_each_batch(0.1)
    client.generate("filler", "filler", 200, 60).has_begun.wait(60)
    client.generate("turn", "chat", 300, 4, session_params={"id": "chat"}).is_over.wait(60)
    client.sleep_before_each_batch(0)


def requests_outrun_their_timeout(client):
    """Sooner or later a deadline falls between two ranks' readings of the clock."""
    for wave in range(150):
        generations = []
        for number in range(4):
            generations.append(client.generate(f"long-{wave:03}-{number}", f"{wave} {number}", 8, 300, False))
            time.sleep(0.013 * (1 + (wave + number) % 4))
        if not all(each.is_over.wait(15) and each.was_answered for each in generations):
            return


def pause_during_a_last_chunk(client):
    """Only one pass of the scheduler is bad, so each pause comes a little later into its prompt."""
    client.sleep_before_each_batch(0.2)
    for attempt in range(24):
        generation = client.generate(f"chunked-{attempt:02}", str(attempt), 140, 4)
        time.sleep(0.3 + 0.05 * attempt)
        client.control("pause_generation", mode="retract")
        time.sleep(0.5)
        client.control("continue_generation")
        if not (generation.is_over.wait(10) and generation.was_answered):
            break
    client.sleep_before_each_batch(0)


def preemption_in_vain(client):
    """The lowly request makes way for one that is too long even so."""
    client.sleep_before_each_batch(0.05)
    client.generate("filler", "filler", 200, 60, priority=9000).has_begun.wait(60)
    client.generate("lowly", "lowly", 10, 60, priority=0).has_begun.wait(60)
    client.generate("too-long", "too-long", 250, 4, priority=9000).is_over.wait(60)
    client.sleep_before_each_batch(0)


def window_pages_replaced_in_one_batch(client):
    """A long prompt gives up its first window pages, and a short one with the same start brings them back."""
    client.sleep_before_each_batch(0.5)
    client.generate("filler", "filler", 4, 4).has_begun.wait(60)
    client.generate("shared-long", "shared", 32, 4)
    time.sleep(0.1)
    client.generate("shared-short", "shared", 12, 4)
    client.unanswered(patience=30)
    client.sleep_before_each_batch(0)


def two_first_turns_in_one_batch(client):
    """The second is refused, but runs a step even so. By its end the first has left its row to the session."""
    in_session = client.open_streaming_session("chat")
    client.sleep_before_each_batch(1)
    client.generate("filler", "filler", 4, 4).has_begun.wait(60)
    for rid in ("accepted", "refused"):  # both arrive while the scheduler sleeps
        time.sleep(0.2)
        client.generate(rid, rid, 12, 1, **in_session)
    client.unanswered(patience=30)
    client.sleep_before_each_batch(0)


def first_turn_is_aborted(client):
    """The session holds nothing yet, so the turn's own ids are released as if they were the session's."""
    in_session = client.open_streaming_session("chat")
    client.sleep_before_each_batch(0.05)
    client.generate("aborted", "chat", 12, 200, **in_session).has_begun.wait(60)
    client.control("abort_request", rid="aborted")
    client.unanswered(patience=30)
    client.sleep_before_each_batch(0)
    client.control("close_session", session_id="chat")


def first_turn_is_preempted(client):
    """Both rows are in use. The turn makes way for an urgent request, and its session keeps the row."""
    in_session = client.open_streaming_session("chat")
    client.sleep_before_each_batch(0.05)
    client.generate("filler", "filler", 20, 90, priority=50).has_begun.wait(60)
    client.generate("turn", "chat", 20, 90, priority=0, **in_session).has_begun.wait(60)
    client.generate("urgent", "urgent", 20, 4, priority=50).is_over.wait(60)
    client.sleep_before_each_batch(0)


def session_turn_is_pushed_out(client):
    """The turn finds a state to copy and waits, until a request of higher priority wants its place in the queue."""
    client.generate("earlier", "chat", 40, 1).is_over.wait(60)
    client.control("open_session", session_id="chat", capacity_of_str_len=1000)
    client.sleep_before_each_batch(0.1)
    client.generate("filler", "filler", 200, 60, priority=1).has_begun.wait(60)
    client.generate("turn", "chat", 300, 4, priority=0, session_params={"id": "chat"})
    time.sleep(1.5)
    client.generate("urgent", "urgent", 4, 4, priority=1)
    client.unanswered(patience=30)
    client.sleep_before_each_batch(0)


def cached_prompt_ends_on_a_decode_server(client):
    """The prompt is in the tree when the request ends. The answer is under a page long, so no storage is written."""
    client.generate("cached", "cached", 12, 3).is_over.wait(60)


def one_request_is_forgotten(client):
    """By site/planted_faults.py. It shares its batches with others."""
    for rid in ("before", "forgotten", "after"):
        client.generate(rid, rid, 21, 12)


def the_queue_starves(client):
    """The forgotten request keeps too much for the next, which is in the queue by then."""
    client.sleep_before_each_batch(0.02)
    client.generate("forgotten", "forgotten", 200, 60).has_begun.wait(60)
    client.generate("starved", "starved", 300, 4)
    client.generations["forgotten"].is_over.wait(60)
    time.sleep(3)


def steady_requests(client):
    for wave in range(40):
        for number in range(4):
            client.generate(f"steady-{wave}-{number}", f"{wave} {number}", 10, 12)
        client.unanswered(patience=30)


def answers_that_stop(client):
    """Each ends by chance, and some prompts go on from an earlier one."""
    stops = {"temperature": 1, "stop_token_ids": list(range(100, 140))}
    for wave in range(12):
        for number in range(5):
            client.generate(f"stops-{wave}-{number}", str(number), 10 + 4 * wave, 40, False, stops)
        client.unanswered(patience=30)


def streaming_sessions(client):
    """Sessions keep their pages between turns. One is aborted and then closed, one only closed, and one stays open."""
    for session in ("aborted", "closed", "open"):
        client.control("open_session", session_id=session, capacity_of_str_len=1000, streaming=True)
    for turn in range(4):
        for session in ("aborted", "closed", "open"):
            client.generate(f"{session}-{turn}", f"{session} {turn}", 12, 6, session_params={"id": session})
        client.generate(f"plain-{turn}", f"plain {turn}", 70, 6)
        client.unanswered(patience=30)
        time.sleep(0.5)
    client.generate("aborted-last", "aborted", 12, 100, session_params={"id": "aborted"}).has_begun.wait(60)
    client.control("abort_request", rid="aborted-last")
    client.unanswered(patience=30)
    for session in ("aborted", "closed"):
        client.control("close_session", session_id=session)


def beam_searches(client):
    for number in range(8):
        client.generate(f"plain-{number}", "shared", 20 + number, 8)
        client.generate(f"beam-{number}", "shared", 30 + number, 8, stream=False, sampling={"beam_width": 2})
        client.unanswered(patience=30)


def random_traffic(client):
    """Aborts, sessions, priorities, pauses and flushes, by the seed in TRAFFIC_SEED. It aims at no bug.

    With TRAFFIC_STREAMS set, some sessions are streaming ones.
    """
    rng, sessions = random.Random(os.environ.get("TRAFFIC_SEED", "0")), []

    def generate(step, **fields):
        prompt, length, new_tokens = rng.choice("abc"), rng.randint(5, 140), rng.choice((1, 8, 40, 100))
        fields["priority"] = rng.choice((0, 0, 30, 9000))
        client.generate(f"random-{step:03}", prompt, length, new_tokens, rng.random() < 0.5, **fields)

    def turn(step):
        if not sessions or rng.random() < 0.2:
            sessions.append(f"session-{step}")
            streaming = "TRAFFIC_STREAMS" in os.environ and rng.random() < 0.5
            client.control("open_session", session_id=sessions[-1], capacity_of_str_len=1000, streaming=streaming)
        generate(step, session_params={"id": rng.choice(sessions)})

    def abort(step):
        client.control("abort_request", rid=f"random-{max(step - rng.randint(1, 6), 0):03}")

    def pause(_):
        client.control("pause_generation", mode=rng.choice(("retract", "in_place", "abort")))
        time.sleep(rng.choice((0.05, 0.05, 1.2)))
        client.control("continue_generation")

    def flush(_):
        client.control("flush_cache")

    for step, move in enumerate(rng.choices((generate, turn, abort, pause, flush), (14, 3, 4, 1, 1), k=150)):
        move(step)
        time.sleep(rng.random() * 0.1)
    client.unanswered(patience=60)


def play(name, port, fields):
    client = Client(port, fields)
    globals()[name](client)
    unanswered = client.unanswered(patience=10)
    time.sleep(1.5)  # the idle check runs
    return {"unanswered": unanswered}

"""Where the inputs are heard. Each hook is put on only if this server needs it, since most run at every pass."""

import os
import time
from collections.abc import Iterator
from typing import Any

from kvforensics.parsers.packed.inputs import MARK, SUFFIX, VERSION

from ..guard import hooked
from ..places import find, replace_everywhere
from ..recording import Recording
from .journal import Journal
from .listening import Inputs
from .settings import describe

SCHEDULER = "managers.scheduler.Scheduler"
RECEIVER = "managers.scheduler_components.request_receiver.SchedulerRequestReceiver"
REQUEST = "managers.schedule_batch.Req"
# SGLang's method -> that of Inputs. Releases have some of each table.
TIMEOUTS = {
    "_poll_timeout_aborts": "poll_timeouts",
    "_abort_on_waiting_timeout": "time_out_the_waiting",
    "_abort_on_running_timeout": "time_out_the_running",
}
ACCEPTS = {"update_finish_state": "accept", "check_finished": "accept"}
TIMEOUT_VARIABLES = ("SGLANG_REQ_WAITING_TIMEOUT", "SGLANG_REQ_RUNNING_TIMEOUT")


def receiver_in(package: str) -> Any:
    """The class that has `recv_requests`."""
    return find(package, RECEIVER) or find(package, SCHEDULER)


def record_inputs(scheduler: Any, recording: Recording, package: str, about: dict[str, str]) -> None:
    """Beside the recording's trace, and under its name."""
    if not hasattr(receiver_in(package), "recv_requests"):
        return
    channels = getattr(scheduler, "ipc_channels", scheduler)
    leads = getattr(channels, "recv_from_tokenizer", None) is not None
    server = describe(scheduler, recording.pools, package)
    header = {MARK: VERSION, **about, "started": time.time(), "leads": leads, **server}
    tokens = sum(getattr(recording.pools.leaves[name], "size", 0) for name in recording.pools.token_pages)
    journal = Journal(recording.writer.path.with_suffix(SUFFIX), header, tokens)
    microbatches = server["arguments"].get("pp_size", 1) + server["arguments"].get("pp_async_batch_depth", 0)
    inputs = Inputs(journal, leads, microbatches, lambda: recording.batches)
    recording.writer.write_also = inputs.write

    def listener_of(_: tuple[Any, ...]) -> Inputs | None:
        return inputs if inputs.is_on and not recording.writer.stopped else None

    speculates = bool({"ngram_speculation", "draft_model"}.intersection(server["features"]))
    for owner, methods in _places(package, leads, speculates):
        for name in (name for name in methods if hasattr(owner, name)):
            setattr(owner, name, hooked(getattr(owner, name), getattr(Inputs, methods[name]), listener_of))
    if leads:
        release = find(package, "mem_cache.common.release_kv_cache")
        replace_everywhere(package, release, hooked(release, Inputs.release, listener_of))


def _places(package: str, leads: bool, speculates: bool) -> Iterator[tuple[Any, dict[str, str]]]:
    yield receiver_in(package), {"recv_requests": "receive"}
    yield find(package, "session.session_controller.SessionController"), {"_close": "close_session"}
    if any(float(os.environ.get(name) or 0) > 0 for name in TIMEOUT_VARIABLES):
        yield find(package, SCHEDULER), TIMEOUTS
    if leads:
        yield find(package, SCHEDULER), {"_add_request_to_queue": "queue"}
    if leads and speculates:
        yield find(package, REQUEST), ACCEPTS

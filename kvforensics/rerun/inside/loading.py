"""Makes the installed SGLang ready to build the recorded server's schedulers."""

import importlib
import inspect
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...recorder.inputs.settings import FORMER_NAMES, defaults_of
from ...recorder.settings import DIRECTORY
from ..scenario import Server
from . import clock, compiled, machine, model, speculation, transfers
from .driver import Driver, Status
from .jobs import Job
from .parts import PACKAGE, module, part

MODEL_FOLDER = "model"
# No argument that names a file, a host or code is ever taken from a recording.
OWN_ARGUMENTS = {
    "model_path": MODEL_FOLDER,
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "disable_cuda_graph": True,
    "disable_custom_all_reduce": True,
    "mem_fraction_static": 0.95,  # only an upper bound, since the pools' sizes are given
    "random_seed": 0,
    "host": "127.0.0.1",
    "nccl_port": 1,  # never bound: the ranks meet in a file
    "watchdog_timeout": 1e6,  # a debugger may stand for hours
    "dist_timeout": 1_000_000,
    "log_level": "warning",
}
OWN_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
    "OMP_NUM_THREADS": "1",  # a pool of threads would not survive a fork
    "TORCHDYNAMO_DISABLE": "1",
}


@dataclass(frozen=True)
class Loaded:
    release: str
    arguments: Mapping[str, Any]

    def run_a_rank(self, job: Job, place: tuple[int, int], status: Status, terminal: int) -> None:
        """In a process of its own. It returns only if the scheduler has failed."""
        status.release = self.release[:80].encode("ascii", "replace")
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (job.folder / ".ranks").as_uri()
        os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = tempfile.mkdtemp()
        os.environ[DIRECTORY] = str(job.folder)
        part("plugins.load_plugins")()
        Driver(job, place, status, terminal).attach()
        server_args = _server_args(self.arguments)
        stage, rank = place
        given = {
            "server_args": server_args,
            "port_args": part("server_args.PortArgs").init_new(server_args),
            "gpu_id": stage * job.scenario.server.ranks + rank,
            "tp_rank": rank,
            "pp_rank": stage,
            "dp_rank": None,
            "pipe_writer": SimpleNamespace(send=lambda _: None),
        }
        run = part("managers.scheduler.run_scheduler_process")
        needed = (name for name, each in inspect.signature(run).parameters.items() if each.default is each.empty)
        run(**{name: given.get(name, 0) for name in needed})


def load(server: Server, device: str) -> Loaded:
    os.environ.update({name: str(value) for name, value in server.variables.items()} | OWN_VARIABLES)
    clock.stop_the_timeouts()
    machine.prepare(device)
    compiled.borrow()
    release = str(getattr(importlib.import_module(PACKAGE), "__version__", "unknown"))
    for path in ("managers.scheduler", "managers.tp_worker", "model_executor.model_runner"):
        module(path)
    machine.stand_in(server, device)
    transfers.stand_in(server)
    speculation.stand_in(server, device)
    Path(MODEL_FOLDER).mkdir(exist_ok=True)
    Path(MODEL_FOLDER, "config.json").write_text(json.dumps(model.config_of(server)))
    model.load(server)
    own = OWN_ARGUMENTS | {"device": device.partition(":")[0], "tp_size": server.ranks}
    return Loaded(
        release, {**server.arguments, **speculation.arguments_of(server), **transfers.arguments_of(server), **own}
    )


def _server_args(arguments: Mapping[str, Any]) -> Any:
    """Those that this release has."""
    kind = part("server_args.ServerArgs")
    known = defaults_of(kind)
    named = {name if name in known else FORMER_NAMES.get(name, name): value for name, value in arguments.items()}
    if lacking := [name for name in named if name not in known and name.startswith("enable_") and named[name]]:
        raise ValueError(f"this release has no --{lacking[0].replace('_', '-')}; rerun with the recorded one")
    server_args = kind(**{name: value for name, value in named.items() if name in known})
    if hasattr(server_args, "resolve_once"):
        server_args.resolve_once()
    server_args.check_server_args()
    return server_args

"""Runs a function on real gloo ranks.

Ranks are forked from a server that has imported the libraries, so a launch takes a fraction of a second.
CUDA doesn't survive a fork, so that server sees no GPU, and ranks that need one start afresh.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

ENVIRONMENT = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(
            "deepspeed",
            "peft",
            "pytest",
            "torch._inductor.compile_fx",
            "torch.utils.tensorboard",
            "transformers.models.llama.modeling_llama",
        ),
        *("megatrain.engines.fsdp", "megatrain.running.run", "megatrain.tasks.pretrain", "tests.warm_up"),
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_on_ranks(size, function, *arguments, timeout_s=200, on_gpu=False):
    """Each rank's result. `function` is a module-level function; an exception on any rank fails the test."""
    with started_ranks(size, function, *arguments, on_gpu=on_gpu) as (processes, folder):
        deadline = time.monotonic() + timeout_s
        while (alive := [p.sentinel for p in processes if p.is_alive()]) and not any(
            process.exitcode for process in processes
        ):
            assert wait(alive, deadline - time.monotonic()), "the ranks hang"
        errors = [path.read_text() for path in sorted(folder.glob("*.error"), key=os.path.getmtime)]
        assert not errors, errors[0]
        assert [process.exitcode for process in processes] == [0] * size
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(size)]


@contextmanager
def started_ranks(size, function, *arguments, on_gpu=False):
    """The live processes, and the folder with each rank's `N.output`. Leaving the block kills the rest."""
    with tempfile.TemporaryDirectory() as name:
        shared = (size, free_port(), Path(name), function, arguments)
        context = multiprocessing.get_context("spawn") if on_gpu else _CONTEXT
        processes = [context.Process(target=_rank_main, args=(rank, *shared)) for rank in range(size)]
        with patch.dict(os.environ, {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}):
            for process in processes:
                process.start()
        try:
            yield processes, Path(name)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank_main(rank, size, port, folder, function, arguments):
    import torch

    gc.freeze()  # A full collection would copy every page shared with the server.
    os.environ.update(ENVIRONMENT, MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The suite itself may run under nohup.
    torch.set_num_threads(1)
    output = os.open(folder / f"{rank}.output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*arguments)))
    except Exception:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)

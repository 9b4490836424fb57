"""Stopping and restarting under the real `torchrun` and `deepspeed` commands."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from torch.distributed import TCPStore

from tests.health.incidents import assert_same_run, last_step, log_of, saved_steps, wait_for
from tests.ranks import ENVIRONMENT, free_port
from tests.runs import ZERO, as_flags, settings_for, status, train

ROOT = Path(__file__).parents[2]
# The time limit ends the ranks if the test itself is killed.
ENDLESS = {"train.max_steps": 10**6, "train.time_limit": "4 min", "compile": False}


class Launch:
    """A command in a process group of its own, as a shell starts it."""

    def __init__(self, words, output, environment):
        path = os.pathsep.join(
            [str(output.parent / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        variables = os.environ | ENVIRONMENT | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""} | environment
        self.output, self._seen = output, set()
        with output.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, words)),
                env=variables,
                cwd=ROOT,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def until(self, condition):
        def holds():
            assert self.living(), self.output.read_text()
            return condition()

        wait_for(holds)
        self.living()

    def living(self):
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                top = psutil.Process(self.process.pid)
                self._seen |= {top, *top.children(recursive=True)}
        return [process for process in self._seen if is_alive(process)]

    def rank(self, number):
        return next(each for each in self.living() if each.environ().get("LOCAL_RANK") == str(number))

    def await_end(self, patience_s=100):
        wait_for(lambda: not self.living(), patience_s)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def launch(tmp_path):
    launches = []

    def start(*words, **environment):
        launches.append(Launch(words, tmp_path / "output", environment))
        return launches[-1]

    yield start
    for process in (process for each in launches for process in each.living()):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def launcher(name):
    if name == "torchrun":
        return ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["deepspeed", "--num_accelerators", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]


@pytest.mark.parametrize(
    ("name", "layout", "number"), [("torchrun", {}, signal.SIGKILL), ("deepspeed", ZERO[2], signal.SIGTERM)]
)
def test_a_run_saves_when_its_launcher_is_killed_or_terminated(
    assets, tmp_path, launch, name, layout, number
):
    """Neither reaches the ranks as a signal: `deepspeed` doesn't forward SIGTERM."""
    run = tmp_path / "run"
    flags = as_flags(settings_for(assets, "pretrain", run, ENDLESS | layout))
    started = launch(*launcher(name), "launch/pretrain.py", *flags)
    started.until(lambda: last_step(run) >= 2)
    started.process.send_signal(number)
    started.await_end()
    assert status(run) == {"status": "stopped", "step": last_step(run), "reason": "the launcher's end"}
    assert saved_steps(run) == [last_step(run)]
    assert "To resume: torchrun --nproc-per-node 2 launch/pretrain.py" in started.output.read_text()


def idle_ranks(launch, name, folder, saving_s):
    started = launch(*launcher(name), ROOT / "tests/health/idle_rank.py", folder, saving_s)
    started.until(lambda: len(list(folder.glob("*.ready"))) == 2)
    return started


def reasons(folder):
    return [path.read_text() for path in folder.glob("*.reason")]


def test_torchrun_passes_sigterm_on(tmp_path, launch):
    started = idle_ranks(launch, "torchrun", tmp_path, 0)
    started.process.terminate()
    started.await_end()
    assert reasons(tmp_path) == ["SIGTERM"] * 2


@pytest.mark.parametrize("name", ["torchrun", "deepspeed"])
def test_the_first_ctrl_c_leaves_time_to_save_and_the_second_ends_the_ranks(tmp_path, launch, name):
    started = idle_ranks(launch, name, tmp_path, 500)
    ranks = [started.rank(0), started.rank(1)]
    os.killpg(started.process.pid, signal.SIGINT)
    started.until(lambda: len(reasons(tmp_path)) == 2)
    time.sleep(1)
    assert all(map(is_alive, ranks))
    os.killpg(started.process.pid, signal.SIGINT)
    wait_for(
        lambda: not any(map(is_alive, ranks)), patience_s=20
    )  # The launchers' own kill comes after 30 s.


def fake_slurm(folder):
    scripts = {
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "scontrol": f'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" >> {folder}/asked; fi',
    }
    (folder / "bin").mkdir()
    for name, script in scripts.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    return {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "127.0.0.1", "SLURM_JOB_NODELIST": "here"}


def test_the_slurm_script_restarts_after_a_killed_rank_and_requeues_when_time_is_up(assets, tmp_path, launch):
    run = tmp_path / "my run"
    settings = settings_for(assets, "pretrain", run, ENDLESS | {"checkpoint.every": 3, "resume": "never"})
    job = fake_slurm(tmp_path) | {
        "RANKS_PER_NODE": "2",
        "PORT": str(free_port()),
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    started = launch("launch/slurm.sh", run, "launch/pretrain.py", *as_flags(settings), **job)
    started.until((run / "checkpoints/latest").exists)
    started.rank(1).kill()
    reached = last_step(run)
    started.until(lambda: "Resuming from" in log_of(run) and last_step(run) > reached + 1)
    started.process.send_signal(signal.SIGUSR1)
    started.await_end()
    assert started.process.wait() == 0 and (tmp_path / "asked").read_text() == "requeue 7\n"
    assert status(run)["status"] == "stopped" and not (run / "STOP").exists()
    train(
        2, "pretrain", settings | {"output_dir": str(tmp_path / "whole"), "train.stop_after": last_step(run)}
    )
    assert_same_run(run, tmp_path / "whole")


def without_a_store(folder):
    job = fake_slurm(folder)
    (folder / "bin/python").write_text("#!/bin/bash\nexec sleep 60\n")
    (folder / "bin/python").chmod(0o755)
    return job


@pytest.mark.parametrize(
    ("ending", "step", "srun_code", "code", "requeues"),
    [
        ("finished", 9, 0, 0, False),
        ("finished", 9, 1, 0, False),
        ("finished", 5, 1, 1, False),
        ("stopped", 9, 0, 0, False),
        ("failed", 5, 3, 3, False),
        ("failed", 9, 1, 1, True),
        ("running", 9, 1, 1, True),
    ],
)
def test_the_slurm_script_requeues_a_failed_run_only_if_it_got_further(
    tmp_path, launch, ending, step, srun_code, code, requeues
):
    job = without_a_store(tmp_path)
    (tmp_path / "status.json").write_text('{"status": "failed", "step": 5}')
    after = json.dumps({"status": ending, "step": step})
    (tmp_path / "bin/srun").write_text(
        f"#!/bin/bash\necho '{after}' > {tmp_path}/status.json\nexit {srun_code}"
    )
    assert launch("launch/slurm.sh", tmp_path, "launch/pretrain.py", **job).process.wait() == code
    assert (tmp_path / "asked").exists() == requeues


@pytest.mark.parametrize("words", [[], ["--checkpoint.snapshot_every", "3"], ["--config", "RUN/own.yaml"]])
def test_the_slurm_script_asks_for_snapshots_unless_the_user_has(tmp_path, launch, words):
    job = without_a_store(tmp_path) | {"TRAINING_HOSTS": ",".join("abcdefghi")}
    (tmp_path / "own.yaml").write_text("checkpoint:\n  snapshot_every: null\n")
    (tmp_path / "bin/srun").write_text(f'#!/bin/bash\necho "$*" > {tmp_path}/asked')
    words = [word.replace("RUN", str(tmp_path)) for word in words]
    assert launch("launch/slurm.sh", tmp_path, "launch/pretrain.py", *words, **job).process.wait() == 0
    asked = (tmp_path / "asked").read_text()
    assert "--nnodes 7:9" in asked and ("snapshot_every 10" in asked) == (not words)


MEETING_RANK = """
import pathlib, sys, time
from megatrain.distributed.mesh import join_mesh

world, folder = join_mesh("cpu").world, pathlib.Path(sys.argv[-1])
(folder / f"rank {world.rank} of {world.size}").touch()
while not world.reduce_integers([(folder / "STOP").exists()], "max")[0]:
    time.sleep(0.2)
(folder / "status.json").write_text('{"status": "stopped"}')
"""


@pytest.mark.sweep
def test_under_the_slurm_script_the_second_node_goes_on_when_the_first_is_lost(tmp_path, launch):
    job = fake_slurm(tmp_path) | {"TRAINING_HOSTS": "a,b", "RANKS_PER_NODE": "1", "PORT": str(free_port())}
    nodes = 'for n in 1 2; do PET_LOCAL_ADDR=127.0.0.$n "$@" & done; wait; exit 1'
    (tmp_path / "bin/srun").write_text(f"#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\n{nodes}")
    (tmp_path / "rank.py").write_text(MEETING_RANK)
    started = launch("launch/slurm.sh", tmp_path, tmp_path / "rank.py", **job)
    started.until((tmp_path / "rank 1 of 2").exists)
    (tmp_path / "rank 0 of 1").unlink(missing_ok=True)
    for process in started.living():
        with suppress(psutil.NoSuchProcess):
            if process.environ().get("PET_LOCAL_ADDR") == "127.0.0.1":
                process.kill()
    started.until((tmp_path / "rank 0 of 1").exists)
    started.process.send_signal(signal.SIGUSR1)
    started.await_end()
    assert (tmp_path / "asked").read_text() == "requeue 7\n"


@pytest.mark.sweep
def test_plain_torchrun_takes_in_a_host_and_goes_on_without_the_first(tmp_path, launch):
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    (tmp_path / "rank.py").write_text(MEETING_RANK)
    words = f"""--nnodes 2:3 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{store.port}
        --rdzv-conf is_host=0,last_call_timeout=2""".split()

    def host(number):
        return launch("torchrun", *words, tmp_path / "rank.py", tmp_path, PET_LOCAL_ADDR=f"127.0.0.{number}")

    first, second = host(1), host(2)
    second.until((tmp_path / "rank 1 of 2").exists)
    third = host(3)
    third.until((tmp_path / "rank 2 of 3").exists)
    (tmp_path / "rank 1 of 2").unlink()
    for process in first.living():
        process.kill()
    third.until((tmp_path / "rank 1 of 2").exists)
    (tmp_path / "STOP").touch()
    assert (second.process.wait(100), third.process.wait(100)) == (0, 0)


def test_the_vllm_script_gives_the_last_hosts_to_servers_and_the_others_their_urls(tmp_path, launch):
    job = without_a_store(tmp_path) | {"SERVER_NODES": "2", "VLLM_FLAGS": "--enable-lora --max-lora-rank 12"}
    (tmp_path / "bin/scontrol").write_text("#!/bin/bash\nprintf '%s\\n' a b c d\n")
    switches = "dev=$VLLM_SERVER_DEV_MODE$VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    (tmp_path / "bin/srun").write_text(f'#!/bin/bash\necho "{switches} $*" >> {tmp_path}/asked\n')
    assert launch("launch/slurm_vllm.sh", "MODEL", tmp_path, "launch/rl.py", **job).process.wait() == 0
    while len(lines := sorted((tmp_path / "asked").read_text().splitlines())) < 3:
        time.sleep(0.05)
    training, *servers = lines
    assert "--nodelist=a,b torchrun --nnodes 1:2 " in training
    assert 'launch/rl.py --rl.server ["http://c:8000","http://d:8000"]' in training
    for host, line in zip("cd", servers, strict=True):
        assert line.startswith("dev=11 ") and f"--nodelist={host} vllm serve MODEL --host {host}" in line
        assert line.endswith("--generation-config vllm --enable-lora --max-lora-rank 16")
        assert "--api-server-count 1" in line


OFFLOADED_RUN = """
import sys, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from megatrain.cli.main import main
from megatrain.building import setup

setup.core_count = lambda: 6
register_optimizer_step_pre_hook(lambda *_: print(f"step with {torch.get_num_threads()} threads", flush=True))
main(["pretrain", *sys.argv[1:]])
"""


@pytest.mark.sweep
def test_under_torchrun_an_offloaded_optimizer_gets_its_share_of_the_cores(assets, tmp_path):
    (tmp_path / "run.py").write_text(OFFLOADED_RUN)
    run = settings_for(assets, "pretrain", tmp_path / "run", ZERO["2_offload"] | {"train.max_steps": 1})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    environment = os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    del environment["OMP_NUM_THREADS"]
    words = [*torchrun, "--master-port", str(free_port()), str(tmp_path / "run.py"), *as_flags(run)]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"step with (\d+) threads", done.stdout)) == {"3"}

"""Neither Kubernetes nor Docker runs here: the manifest is held to Kubeflow's schema, and the rest to it."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from kubeflow_trainer_api import models
from torch.distributed.run import config_from_args, parse_args

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "launch/kubeflow"
RUNTIME, JOB = yaml.safe_load_all((FOLDER / "trainjob.yaml").read_text())
PODS = {
    each["name"]: each["template"]["spec"]["template"]["spec"]
    for each in RUNTIME["spec"]["template"]["spec"]["replicatedJobs"]
}
(NODE,) = PODS["node"]["containers"]
VARIABLES = {each["name"]: each.get("value", "x") for each in NODE["env"] + JOB["spec"]["trainer"]["env"]}


@pytest.mark.parametrize("manifest", [RUNTIME, JOB])
def test_kubeflows_schema_knows_every_field_of_the_manifest(manifest):
    # The models drop a field that they don't know, so it wouldn't come back.
    assert getattr(models, f"TrainerV1alpha1{manifest['kind']}").from_dict(manifest).to_dict() == manifest


def test_the_manifest_and_the_image_fit_each_other():
    assert JOB["spec"]["runtimeRef"] == {"kind": RUNTIME["kind"], "name": RUNTIME["metadata"]["name"]}
    assert VARIABLES["RENDEZVOUS"].rpartition(":")[2] in PODS["rendezvous"]["containers"][0]["command"][-1]
    assert int(VARIABLES["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < PODS["node"]["terminationGracePeriodSeconds"]
    (memory,) = (each["name"] for each in NODE["volumeMounts"] if each["mountPath"] == "/dev/shm")
    assert {each["name"]: each for each in PODS["node"]["volumes"]}[memory]["emptyDir"]["medium"] == "Memory"
    copied = " ".join(re.findall(r"^COPY (.*) \S+$", (FOLDER / "Dockerfile").read_text(), re.M)).split()
    assert "launch" in copied and all((ROOT / each).exists() for each in copied)


def test_torchrun_reads_a_pods_command_as_an_elastic_launch_with_snapshots(tmp_path):
    (tmp_path / "torchrun").write_text('#!/bin/bash\nprintf "%s\\n" "$@"')
    (tmp_path / "torchrun").chmod(0o755)
    variables = VARIABLES | {"PET_NNODES": "4", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    folder, *_ = given = JOB["spec"]["trainer"]["args"]
    words = subprocess.check_output([*NODE["command"], *given], cwd=ROOT, env=variables, text=True)
    launch, _, arguments = config_from_args(parse_args(words.splitlines()))
    assert (launch.min_nodes, launch.max_nodes, launch.rdzv_backend) == (3, 4, "c10d")
    assert arguments[-4:] == ["--checkpoint.snapshot_every", "10", "--output_dir", folder]

import re
import subprocess
import sys

import pytest

from megatrain.cli.main import main
from megatrain.config.loading import flatten
from megatrain.config.schema import Config
from megatrain.config.stages import STAGES
from megatrain.config.suggestions import THEIR_NAMES

KEYS = flatten(Config().model_dump(mode="json")).keys()


def listed(capsys, *words):
    main(words)
    return dict(re.findall(r"(?m)^  --([\w.]+) (.*)$", capsys.readouterr().out))


def test_each_stage_lists_its_main_settings_with_its_own_defaults(capsys):
    by_stage = {stage: listed(capsys, stage, "--help") for stage in STAGES}
    assert (by_stage["sft"]["optim.lr"], by_stage["dpo"]["optim.lr"]) == ("2e-05", "5e-07")
    assert "rl.reward" in by_stage["rl"] and "rl.reward" not in by_stage["sft"]


def test_help_lists_a_section_or_everything(capsys):
    assert listed(capsys, "sft", "--help", "all").keys() >= KEYS
    assert listed(capsys, "sft", "-h", "lora").keys() == {key for key in KEYS if key.startswith("lora.")}
    with pytest.raises(SystemExit):
        main(["sft", "--help", "optm"])
    assert "did you mean optim?" in capsys.readouterr().err


def test_the_trainers_names_lead_to_keys_that_exist():
    assert THEIR_NAMES.keys() <= KEYS | {"data.fields", "optim.options", "chat.template_kwargs"}


def test_importing_torchao_prints_nothing():
    pytest.importorskip("torchao")
    done = subprocess.run([sys.executable, "-c", "import megatrain, torchao"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

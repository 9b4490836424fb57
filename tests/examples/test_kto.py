import copy
import json
from functools import partial
from itertools import islice

import peft
import pytest
import torch
from transformers import AutoTokenizer

from examples import kto
from megatrain.cli.main import main
from tests.architectures import load_plainly
from tests.ranks import run_on_ranks
from tests.reference import train_plainly
from tests.runs import FSDP, ZERO, column, config_for, relative_error, settings_for, tensors, train_here

KTO, BETA = f"{kto.__file__}:Kto", 0.3


@pytest.fixture
def records(assets, tmp_path):
    """Mostly good replies, so that the replies to other prompts gain too, and the KL term is above zero."""
    pairs = map(json.loads, (assets / "pairs.jsonl").read_text().splitlines())
    rows = [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": index % 4 > 0}
        for index, pair in enumerate(islice(pairs, 20))
    ]
    (tmp_path / "rated.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def reply_log_prob(model, tokenizer, prompt, completion):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
    start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template(turns)["input_ids"]
    ids = torch.tensor(ids[: ids.index(tokenizer.convert_tokens_to_ids("<|im_end|>"), start) + 1])
    return model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum()


def kto_loss(model, records, reference, tokenizer):
    def log_ratio(asked, answered):
        texts = (tokenizer, asked["prompt"], answered["completion"])
        return reply_log_prob(model, *texts) - reply_log_prob(reference, *texts).detach()

    mismatched = [log_ratio(record, records[index - 1]) for index, record in enumerate(records)]
    kl = torch.stack(mismatched).mean().clamp(min=0).detach()
    gains = [log_ratio(each, each) - kl if each["label"] else kl - log_ratio(each, each) for each in records]
    return (1 - torch.sigmoid(BETA * torch.stack(gains))).mean()


@pytest.mark.parametrize("adapters", [{}, {"lora.rank": 2}], ids=["full", "lora"])
def test_it_gives_the_plain_update_and_resumes_on_the_other_engine(assets, tmp_path, records, adapters):
    data = {
        "data.train": str(tmp_path / "rated.jsonl"),
        "data.train_on_eval": True,
        "data.eval": str(tmp_path / "rated.jsonl"),
    }
    shared = adapters | data | {"data.shuffle": False, "dpo.beta": BETA, "optim.eps": 1e-6}

    def run(name, changes):
        return settings_for(assets, "kto", tmp_path / name, shared | {"eval.max_batches": 1} | changes)

    halfway, singly = {"train.stop_after": 2}, {"train.micro_batch_size": 1}
    run_on_ranks(1, train_here, kto.Kto(), run("start", {"train.stop_after": 0}), run("to_zero", halfway))
    second = [
        run("to_zero", ZERO[2]),
        run("to_fsdp", ZERO[3] | singly | halfway),
        run("to_fsdp", FSDP | singly),
    ]
    run_on_ranks(2, train_here, kto.Kto(), *second)

    model, tokenizer = load_plainly(assets / "llama"), AutoTokenizer.from_pretrained(assets / "llama")
    loss_of = partial(kto_loss, reference=copy.deepcopy(model), tokenizer=tokenizer)
    if adapters:
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"), model)
        assert not model.load_state_dict(tensors(tmp_path / "start"), strict=False).unexpected_keys
    optim = config_for(kto.Kto().describe_stage(), run("plain", {})).optim
    plain = train_plainly(model, [records[5 * step :][:5] for step in range(4)], loss_of, optim)
    for folder in (tmp_path / "to_zero", tmp_path / "to_fsdp"):
        assert relative_error(tensors(folder), plain.weights, plain.start) < 1e-4
        assert column(folder, "loss") == pytest.approx(plain.losses, rel=1e-4)
        assert max(column(folder, "kl")) > 0.01
        exported = loss_of(load_plainly(folder / "final"), records[:5]).item()
        assert exported == pytest.approx(loss_of(model, records[:5]).item(), rel=1e-4)
        assert column(folder, "eval_loss") == [pytest.approx(exported, rel=1e-4)]


def test_data_show_gives_its_rows_and_names_a_bad_label(assets, tmp_path, capsys):
    (tmp_path / "rated.csv").write_text("prompt,completion,label\na cat,the dog,False\na,b,maybe\n")
    given = ["--model.path", str(assets / "llama"), "--data.train", str(tmp_path / "rated.csv")]
    main(["data", "show", KTO, "--json", "--data.max_bad_rows", "1", *given])
    printed = capsys.readouterr()
    (row,) = map(json.loads, printed.out.splitlines())
    targets = [
        token for token, is_target in zip(row["input_ids"], row["loss_mask"], strict=True) if is_target
    ]
    assert AutoTokenizer.from_pretrained(assets / "llama").decode(targets) == "the dog<|im_end|>"
    assert "rated.csv:3" in printed.err and "label must be true or false, not 'maybe'" in printed.err

import tracemalloc

import pytest
import sentencepiece
from transformers import AutoTokenizer

from megatrain.data.tokenizer.sampling import sample_passages
from megatrain.data.tokenizer.training import train_tokenizer
from megatrain.errors import UserError
from tests.data.tokenizer.corpus import HARD_TEXTS, documents, random_texts


def test_both_libraries_give_the_same_ids_and_the_text_back(trained):
    reference = sentencepiece.SentencePieceProcessor(model_file=str(trained / "tokenizer.model"))
    tokenizer = AutoTokenizer.from_pretrained(trained)
    assert len(tokenizer) == len(reference) == 500
    for text in [*HARD_TEXTS, *random_texts(1000), "".join(documents(3000, seed=2))]:
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text), text[:300]
        assert tokenizer.decode(ids) == text
        assert reference.decode(ids) == text


def test_words_and_indentation_are_learnt(trained):
    tokenizer = AutoTokenizer.from_pretrained(trained)
    assert tokenizer.tokenize(" tokenizer") == [" tokenizer"]
    assert len(tokenizer.encode(" " * 8)) <= 2


def test_a_special_tokens_spelling_can_stay_text(trained):
    tokenizer = AutoTokenizer.from_pretrained(trained)
    text = "<|endoftext|> a<|im_end|><|im_start|><|pad|>"
    ids = tokenizer.encode(text, split_special_tokens=True)
    assert not set(ids) & set(tokenizer.all_special_ids)
    assert tokenizer.decode(ids) == text


def test_the_result_can_chat(trained):
    tokenizer = AutoTokenizer.from_pretrained(trained)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)
    assert tokenizer.decode(ids["input_ids"]) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(ids["input_ids"], skip_special_tokens=True) == "user\nhi\nassistant\n"
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<|endoftext|>", "<|pad|>")


def test_training_is_repeatable_and_quiet(trained, tmp_path, capfd):
    train_tokenizer(iter(documents()), tmp_path, 500, trained.name)
    assert capfd.readouterr() == ("", "")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {
        p.name: p.read_bytes() for p in trained.iterdir()
    }


def test_one_long_line_with_odd_characters_is_learnt_from(tmp_path):
    text = "\x00\ud800\u2585 " + " ".join(documents()).replace("\n", "")
    train_tokenizer([text], tmp_path / "out", 500)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").tokenize(" tokenizer") == [" tokenizer"]


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize(
    ("texts", "vocab_size", "cause"),
    [
        (documents(20), 100, "too small"),
        (documents(20), 265, r"use at least \d+"),
        (documents(20), 50_000, r"use at most \d+"),
        (["", " \n"], 500, "no text"),
    ],
)
def test_a_failure_says_why_and_leaves_nothing(tmp_path, texts, vocab_size, cause, model_type):
    with pytest.raises(UserError, match=cause):
        train_tokenizer(texts, tmp_path / "out", vocab_size, model_type)
    assert not list(tmp_path.iterdir())


def test_a_folder_with_files_is_not_overwritten(tmp_path):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(UserError, match="already exists"):
        train_tokenizer(documents(), tmp_path, 500)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_the_sample_is_bounded_and_spread_over_the_corpus():
    tracemalloc.start()
    sample = sample_passages((f"{index} " + "x" * 1000 for index in range(20_000)), 200_000, seed=0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1_000_000
    assert 190_000 < sum(map(len, sample)) <= 200_000
    assert 0.4 < sum(int(passage.split()[0]) < 10_000 for passage in sample) / len(sample) < 0.6

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from megatrain.config.data import DataConfig
from megatrain.errors import UserError
from tests.data.reading import END, START, byte_tokenizer, jsonl, make_texts, plain_rows, rows_of, run, write

A, B, C = b"abc"


def packed(tmp_path, content, tokenizer=None, name="a.jsonl", **settings):
    data = DataConfig(train=write(tmp_path / name, content), shuffle=False, **settings)
    return run(data, batch=1, tokenizer=tokenizer)


def ids_of(steps):
    return [token for ids, _ in plain_rows(steps) for token in ids]


def test_documents_run_on_into_the_next_row_and_their_end_token_is_a_target(tmp_path):
    assert byte_tokenizer().pad_token_id == END
    steps = packed(tmp_path, jsonl(["ab", "cccc", "a"]), seq_len=6)
    assert plain_rows(steps) == [([A, B, END, C, C, C], [0, 1, 2, 0, 1, 2]), ([C, END, A, END], [0, 1, 0, 1])]
    assert [row.loss_mask.tolist() for row in rows_of(steps)] == [[0, 1, 1, 0, 1, 1], [0, 1, 0, 1]]


def test_without_isolation_positions_run_through_the_row(tmp_path):
    [row] = rows_of(packed(tmp_path, jsonl(["ab", "c"]), isolate_documents=False))
    assert (row.position_ids.tolist(), row.loss_mask.tolist()) == ([0, 1, 2, 3, 4], [0, 1, 1, 1, 1])


@pytest.mark.parametrize("record", [{"text": "ab"}, {"input_ids": [A, B]}, {"input_ids": [START, A, B, END]}])
def test_a_tokenizer_that_adds_a_start_token_gives_exactly_one(tmp_path, record):
    assert ids_of(packed(tmp_path, jsonl([record]), byte_tokenizer(adds_start=True))) == [START, A, B, END]


def test_a_special_tokens_spelling_stays_text_and_the_shared_tokenizer_is_untouched(tmp_path):
    assert ids_of(packed(tmp_path, jsonl(["<s>a</s>"]))) == [*b"<s>a</s>", END]
    assert byte_tokenizer().backend_tokenizer.encode("</s>").ids == [END]


def test_a_spelling_stays_text_where_the_vocabulary_itself_would_match_it(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -3.0) for letter in "a</s>\n")]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.Unigram(pieces, 0)), eos_token="</s>"
    )
    assert ids_of(packed(tmp_path, jsonl(["a</s>a"]), tokenizer)) == [2, 3, 4, 5, 6, 2, 1]


def test_a_tokenizer_without_a_fast_backend_works(tmp_path):
    assert ids_of(packed(tmp_path, jsonl(["a</s>"]), ByT5Tokenizer())) == [*(b + 3 for b in b"a</s>"), 1]


def test_odd_line_separators_and_lone_surrogates_survive(tmp_path):
    content = '{"text": "a\u2028b\x0cc\x85"}\n'.encode() + b'{"text": "\\ud83d \\ud83d\\ude42 \xed\xa0\x80"}'
    expected = [*"a\u2028b\x0cc\x85".encode(), END, *"\ufffd 🙂 \ufffd".encode(), END]
    assert ids_of(packed(tmp_path, content)) == expected


def test_an_unused_field_may_change_type(tmp_path):
    content = jsonl({"text": "a", "meta": meta} for meta in (1, "x", None, {"k": []}, [1.5]))
    assert ids_of(packed(tmp_path, content)) == [A, END] * 5


@pytest.mark.parametrize(
    "splitter",
    [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace(prepend_scheme="first")],
)
def test_a_long_text_in_order_has_the_ids_and_positions_of_one_document(tmp_path, splitter):
    text = "".join(line + ("\n\n" if number % 3 else ".\n") for number, line in enumerate(make_texts(300)))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    lines = text.split("\n")
    backend.train_from_iterator([*lines, "\n"], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    steps = packed(tmp_path, text, tokenizer, name="book.txt", seq_len=50)
    assert ids_of(steps) == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    assert all(positions == list(range(len(positions))) for _, positions in plain_rows(steps))


@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<i8"])
@pytest.mark.parametrize("kind", ["npy", "bin", "llm.c"])
def test_a_flat_array_is_split_at_its_end_tokens_and_gains_nothing(tmp_path, kind, dtype):
    documents = make_texts(30)
    ids = np.array([token for text in documents for token in (*text.encode(), END)], dtype)
    np.save(tmp_path / "a.npy", ids)
    header = np.array([20240520, 1, len(ids)] + [0] * 253, "<i4").tobytes()
    content = {"npy": (tmp_path / "a.npy").read_bytes(), "bin": ids.tobytes()}.get(kind)
    steps = packed(tmp_path, content or header + ids.astype("<u2").tobytes(), name="a.bin", seq_len=32)
    assert plain_rows(steps) == plain_rows(packed(tmp_path, jsonl(documents), seq_len=32))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, 999]}, "999 is outside the tokenizer's 258 ids"),
        ({"input_ids": [[1], [2, 3]]}, "not a list of integers"),
        ({"input_ids": [1.5]}, "not a list of integers"),
        ({"text": None}, "'text' is null"),
        ({"body": "a", "url\x1b": "b"}, r"the fields are 'body', 'url\\x1b'.*data\.fields"),
    ],
)
def test_a_record_without_a_usable_document_says_why(tmp_path, record, cause):
    with pytest.raises(UserError, match=rf"a\.jsonl:1: .*{cause}"):
        packed(tmp_path, json.dumps(record))

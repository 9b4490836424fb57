"""llama.cpp's own converter and tokenizer, which `.ci/run` installs, against `transformers`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
from transformers import AutoTokenizer, LlamaConfig

from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.data.tokenizer.loading import load_tokenizer, tokenizer_files, tokenizer_fingerprint
from megatrain.data.tokenizer.training import train_tokenizer
from tests.data.tokenizer.corpus import HARD_TEXTS, documents, random_texts
from tests.runs import settings_for, train

LLAMA_CPP = Path(sys.prefix, "llama.cpp")
CONVERTER = LLAMA_CPP / "source" / "convert_hf_to_gguf.py"
TOKENIZE = LLAMA_CPP / "bin" / "llama-tokenize"


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


@pytest.mark.skipif(not (CONVERTER.exists() and TOKENIZE.exists()), reason=f"no llama.cpp in {LLAMA_CPP}")
def test_llama_cpp_gives_an_exported_model_the_same_ids(assets, tmp_path):
    train_tokenizer(documents(), trained := tmp_path / "tokenizer", 500)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    LlamaConfig(vocab_size=512, **sizes).save_pretrained(tmp_path / "model")
    first = {"model.path": str(tmp_path / "model"), "model.tokenizer": str(trained), "train.max_steps": 1}
    first["model.from_scratch"] = True
    second = {"model.path": str(tmp_path / "first"), "chat.special_tokens": ["<think>"], "train.max_steps": 1}
    runs = {"first": first, "second": second}
    train(1, "sft", *(settings_for(assets, "sft", tmp_path / name, each) for name, each in runs.items()))
    export_checkpoint(Checkpoint.open(tmp_path / "second"), tmp_path / "export")
    output_of(sys.executable, CONVERTER, tmp_path / "export", "--outfile", tmp_path / "model.gguf")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    texts = ["the<think> a <think>", *HARD_TEXTS, *random_texts(300), *documents(100, seed=2)]
    # llama.cpp can't tell U+2581 from a space.
    text = "<|endoftext|>".join(texts).replace("\u2581", "")
    command = [TOKENIZE, "--model", tmp_path / "model.gguf", "--stdin", "--ids", "--no-escape"]
    assert json.loads(output_of(*command, input=text.encode())) == tokenizer.encode(text)
    assert 500 in tokenizer.encode(text)


def test_a_models_folder_gets_the_trained_model_file_unless_llama_cpp_would_misread_it(trained):
    files = tokenizer_files(load_tokenizer(str(trained)), "llama")
    expected = (trained / "tokenizer.model").read_bytes() if trained.name == "bpe" else None
    assert files.get("tokenizer.model") == expected
    assert "tokenizer.model" not in tokenizer_files(load_tokenizer(str(trained)), "qwen3")


def test_training_a_unigram_tokenizer_warns_that_llama_cpp_cannot_run_it(tmp_path, caplog):
    train_tokenizer(documents(50), tmp_path, 350, "unigram")
    assert "llama.cpp can't run a unigram" in caplog.text


def test_a_tokenizer_with_real_spaces_in_its_model_keeps_its_ids_and_fingerprint(tmp_path):
    """The first release wrote such models. The fingerprints are the ones that it gave."""
    for kind, fingerprint in {"BPE": "72dc9d83fa746cf9", "UNIGRAM": "cd5b5d9fec65ceac"}.items():
        model = sentencepiece.sentencepiece_model_pb2.ModelProto(
            trainer_spec={"model_type": kind, "byte_fallback": True, "bos_id": -1, "eos_id": 1, "pad_id": 2},
            normalizer_spec=dict.fromkeys(
                ["add_dummy_prefix", "remove_extra_whitespaces", "escape_whitespaces"], False
            ),
        )
        model.pieces.add(piece="<unk>", type="UNKNOWN")
        for name in ("<|endoftext|>", "<|pad|>", "<|im_start|>", "<|im_end|>"):
            model.pieces.add(piece=name, type="USER_DEFINED")
        for byte in range(256):
            model.pieces.add(piece=f"<0x{byte:02X}>", type="BYTE")
        for rank, name in enumerate([" a", "ab", " ab", " ", "a", "b"]):
            model.pieces.add(piece=name, score=-1 - rank)
        (tmp_path / "old.model").write_bytes(model.SerializeToString())
        tokenizer = load_tokenizer(str(tmp_path / "old.model"))
        (tmp_path / kind).mkdir()
        for name, content in tokenizer_files(tokenizer, "llama").items():
            (tmp_path / kind / name).write_bytes(content)
        for loaded in (tokenizer, load_tokenizer(str(tmp_path / kind))):
            assert tokenizer_fingerprint(loaded) == fingerprint
            assert loaded.encode("ab ab\u2581") == [262, 263, 231, 155, 134]
    portable = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "BPE" / "tokenizer.model"))
    assert portable.encode("ab ab", out_type=str) == ["ab", "\u2581ab"]
    assert not (tmp_path / "UNIGRAM" / "tokenizer.model").exists()

import json
import shutil

import pytest
import sentencepiece
from transformers import AutoTokenizer

from megatrain.data.tokenizer.loading import load_tokenizer, tokenizer_files, tokenizer_fingerprint
from megatrain.errors import UserError
from tests.data.chat.templates import Viewer
from tests.data.tokenizer.corpus import HARD_TEXTS, documents


def write(files, folder, model_type):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))


def train_with_defaults(folder, model_type, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents()),
        model_prefix=str(folder / "other"),
        vocab_size=200,
        model_type=model_type,
        minloglevel=2,
        **options,
    )
    return str(folder / "other.model")


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2", "mistral", "gemma3_text", "phi3", "qwen2"])
def test_a_trained_tokenizer_is_unchanged_beside_a_models_config(trained, tmp_path, model_type):
    original = load_tokenizer(str(trained))
    write(tokenizer_files(original, model_type), tmp_path, model_type)
    for loaded in (load_tokenizer(str(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)):
        assert loaded(HARD_TEXTS)["input_ids"] == original(HARD_TEXTS)["input_ids"]
        assert [loaded.decode(loaded.encode(text)) for text in HARD_TEXTS] == HARD_TEXTS
        assert loaded.chat_template == original.chat_template
        assert tokenizer_fingerprint(loaded) == tokenizer_fingerprint(original)


def test_our_bare_model_equals_its_folder(trained, tmp_path):
    shutil.copy(trained / "tokenizer.model", tmp_path)
    folder = load_tokenizer(str(trained))
    for source in (tmp_path, tmp_path / "tokenizer.model"):
        bare = load_tokenizer(str(source))
        assert tokenizer_fingerprint(bare) == tokenizer_fingerprint(folder)
        assert bare.chat_template == folder.chat_template


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_a_model_trained_by_others_gives_sentencepieces_ids(tmp_path, model_type):
    path = train_with_defaults(tmp_path, model_type)
    reference = sentencepiece.SentencePieceProcessor(model_file=path)
    tokenizer = load_tokenizer(path)
    for text in ["the tokenizer  trains\nmodels ", " привет ﬁ 世界", "What is 🙂 value", ""]:
        assert tokenizer.encode(text) == reference.encode(text)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (reference.bos_id(), reference.eos_id())
    write(tokenizer_files(tokenizer), tmp_path, "llama")
    assert tokenizer_fingerprint(load_tokenizer(str(tmp_path))) == tokenizer_fingerprint(tokenizer)


def test_a_word_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="only BPE and unigram"):
        load_tokenizer(train_with_defaults(tmp_path, "word"))


@pytest.mark.parametrize(
    ("files", "source", "cause"),
    [
        ({}, "missing", "no such file or folder"),
        ({}, "", "no tokenizer files"),
        ({"config.json": '{"model_type": "llama"}'}, "", "no tokenizer files"),
        ({"config.json": '{"model_type": "gpt2"}', "tokenizer_config.json": "{}"}, "", "no tokenizer files"),
        ({"tokenizer_config.json": '{"tokenizer_class": "Qwen2Tokenizer"}'}, "", "no tokenizer files"),
        ({"tokenizer_config.json": '{"tokenizer_class": "T5Tokenizer"}'}, "", "no tokenizer files"),
        ({"tokenizer.json": "{broken", "tokenizer_config.json": "{}"}, "", "can't load a tokenizer"),
        ({"x.model": "text"}, "x.model", "not a SentencePiece model"),
        ({"x.model": ""}, "x.model", "not a SentencePiece model"),
    ],
)
def test_what_is_no_tokenizer_is_refused_with_the_cause(tmp_path, files, source, cause):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        load_tokenizer(str(tmp_path / source))


def test_the_fingerprint_follows_ids_and_nothing_else(trained):
    tokenizer = load_tokenizer(str(trained))
    seen = [tokenizer_fingerprint(tokenizer)]
    tokenizer(["a", "b c d"], padding=True, truncation=True, max_length=2, split_special_tokens=True)
    tokenizer.chat_template = "other"
    assert tokenizer_fingerprint(tokenizer) == seen[0]
    tokenizer.add_tokens(["<new>"])
    seen.append(tokenizer_fingerprint(tokenizer))
    tokenizer.add_eos_token = True
    seen.append(tokenizer_fingerprint(tokenizer))
    tokenizer.eos_token = "<|im_end|>"
    seen.append(tokenizer_fingerprint(tokenizer))
    assert len(set(seen)) == 4


def test_a_hub_tokenizers_fingerprint_survives_saving(tmp_path):
    try:
        tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M")
    except UserError as error:
        pytest.skip(str(error))
    write(tokenizer_files(tokenizer), tmp_path, "llama")
    assert tokenizer_fingerprint(load_tokenizer(str(tmp_path))) == tokenizer_fingerprint(tokenizer)


def test_trained_and_foreign_models_can_encode_conversations(trained, tmp_path):
    foreign = train_with_defaults(tmp_path, trained.name)
    for source in (str(trained), foreign):
        viewer = Viewer(load_tokenizer(source))
        targets = viewer.targets({"prompt": "What is the value", "completion": "the models"})
        assert [text.replace(" <|", "<|").strip() for text in targets] == ["the models<|im_end|>"]
        assert len(viewer.setup.new_token_ids) == (2 if source == foreign else 0)

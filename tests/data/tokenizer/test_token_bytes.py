import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import TokenizersBackend

from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.data.tokenizer.token_bytes import TokenBytes

TEXT = "the  naïve cat sees 猫 🙂\n\tunder Ġ a stone"


def trained(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind == "byte level":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=45, show_progress=False))
    return TokenizersBackend(tokenizer_object=tokenizer, eos_token="<end>")


@pytest.mark.parametrize("kind", ["ours", "byte level", "spaces as a mark"])
def test_a_texts_tokens_add_up_to_its_bytes_and_special_tokens_to_none(kind, assets):
    tokenizer = load_tokenizer(str(assets / "tokenizer")) if kind == "ours" else trained(kind)
    tokenizer.add_tokens(["naïve"])
    ids = [*tokenizer.encode(TEXT, add_special_tokens=False), tokenizer.eos_token_id]
    lengths = TokenBytes(tokenizer)
    assert lengths.total(np.array(ids)) == len(TEXT.encode())
    assert sum(lengths.total(np.array([token])) for token in ids) == len(TEXT.encode())

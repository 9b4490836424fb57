import pytest

from megatrain.data.tokenizer.training import train_tokenizer
from tests.data.tokenizer.corpus import documents


@pytest.fixture(scope="session", params=["bpe", "unigram"])
def trained(request, tmp_path_factory):
    """The folder of a small trained tokenizer, named after its type."""
    folder = tmp_path_factory.mktemp("tokenizers") / request.param
    train_tokenizer(documents(), folder, 500, request.param)
    return folder

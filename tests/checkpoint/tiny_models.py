"""Tiny models, and checkpoints of them as the training loop writes them."""

import tempfile
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.store import CheckpointStore
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.shards import Shard

VOCABULARY = 37
TEMPLATE = "{% for message in messages %}{{ message.content }} w1 {% endfor %}"
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**SIZES, tie_word_embeddings=False),
    "tied": lambda: tf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "gpt2": lambda: tf.GPT2Config(
        vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=2, n_positions=64, bos_token_id=1, eos_token_id=1
    ),
    # More than ten experts, whose files don't sort as their numbers do.
    "mixtral": lambda: tf.MixtralConfig(**SIZES, num_local_experts=12),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(
        **SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
    ),
    "neox": lambda: tf.GPTNeoXConfig(**SIZES),
}


def tiny_model(kind, seed=0, auto_class=tf.AutoModelForCausalLM, **changes):
    config = CONFIGS[kind]()
    config.update(changes)
    torch.manual_seed(seed)
    model = auto_class.from_config(config).eval()
    model.config.architectures = [type(model).__name__]
    return model


def tiny_tokenizer(size=VOCABULARY):
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, unk_token="w2"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w1", chat_template=TEMPLATE)


def logits_of(model, length=12):
    tokens = torch.randint(2, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        return model.eval()(input_ids=tokens).logits


def files_of(*savables):
    with tempfile.TemporaryDirectory() as folder:
        for savable in savables:
            savable.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def save_tensors(run, tensors, files, step=1, **state):
    store = CheckpointStore(CheckpointConfig(keep=None, background=False), str(run), Ranks())
    shards = {f"model/{name}": Shard.whole(tensor) for name, tensor in tensors.items()}
    store.save(step, shards, {"progress": {"step": step}, **state}, files)
    store.close()
    return Checkpoint.open(store.path_of(step))


def save_model(run, model, *savables, **state):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return save_tensors(run, trained, files_of(model.config, *savables), **state)


def load_whole(folder, auto_class=tf.AutoModelForCausalLM):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model

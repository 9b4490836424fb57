"""Small templates with the traits of the families in use, and a tokenizer for them."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import TokenizersBackend

from megatrain.config.chat import ChatConfig
from megatrain.data.chat.encoder import ConversationEncoder, prepare_chat_tokenizer

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>' }}"
    "{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
# No generation prompt, and the system message moves to the last question.
MISTRAL = (
    "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '\n\n' if messages[0].role == 'system' and m is sameas last }}"
    "{{ m.content }} [/INST]{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}{% endif %}"
    "{% endfor %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "{{ '<start_of_turn>' + m.role | replace('assistant', 'model') + '\n' + m.content | trim }}"
    "{{ '<end_of_turn>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)
# Drops earlier thoughts, and opens the last one in the generation prompt.
REASONING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}"
    "{% if m.role == 'assistant' and loop.last %}"
    "{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}"
    "{{ '<think>\n' + thought + '</think>' }}{% endif %}{{ parts[-1] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}"
    "{{ '</think>' if enable_thinking is false }}{% endif %}"
)


def chatml_with(body, prefill=""):
    """`body` writes what is inside the turn of the message `m`."""
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}" + body + "{{ '<|im_end|>\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n" + prefill + "' }}{% endif %}"
    )


_CALLS = "{% for c in m.tool_calls or [] %}CALL {{ c.function | tojson }}{% endfor %}"
_SCHEMAS = "{% if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}"
STRIPS_THOUGHTS = chatml_with("{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}")
OWN_THOUGHT_BLOCK = chatml_with(
    "{{ '<think>\n' + m.reasoning_content | default('') + '\n</think>\n' if m.role == 'assistant' }}"
    "{{ m.content }}",
    prefill="<think>\n",
)
THINKING_FIELD = chatml_with("{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}")
SYSTEM_WHEN_LAST = (
    "{% for m in messages if m.role != 'system' %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{{ messages[0].content + ' / ' if messages[0].role == 'system' and m.role == 'user' and loop.last }}"
    "{{ m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
NO_SCHEMAS = chatml_with("{{ m.content }}" + _CALLS)
NO_PARAMETERS = "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}{% endfor %}"
NO_PARAMETERS += NO_SCHEMAS
FIRST_CALL_ONLY = _SCHEMAS + chatml_with(
    "{{ m.content }}{{ 'CALL ' + m.tool_calls[0].function | tojson if m.tool_calls }}"
)
NO_TEXT_BESIDE_CALLS = _SCHEMAS + chatml_with("{{ m.content if not m.tool_calls }}" + _CALLS)
# As in GLM, only the next turn's header ends a reply.
OPEN_ENDED = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content }}" + _CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
CONTROL_TOKENS = [
    *["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    *["<start_of_turn>", "<end_of_turn>", "<think>", "</think>"],
    *["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"],
]
ANY_LOSS = ["system", "tools", "reasoning", "text"]


def make_tokenizer(template=None, control_tokens=CONTROL_TOKENS, adds_start=True, **options):
    """A token per byte, except that a space merges with `A`, and a newline with a newline."""
    merges = [("Ġ", "A"), ("Ċ", "Ċ")]
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    start = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.post_processor = processors.Sequence([processors.ByteLevel(), *([start] if adds_start else [])])
    backend.add_special_tokens(control_tokens)
    options = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", **options}
    return TokenizersBackend(tokenizer_object=backend, chat_template=template, **options)


class Viewer:
    """An encoder whose rows are shown as text, with «targets» marked."""

    def __init__(self, tokenizer_or_template=CHATML, seq_len=10_000, **settings):
        is_template = tokenizer_or_template is None or isinstance(tokenizer_or_template, str)
        self.tokenizer = make_tokenizer(tokenizer_or_template) if is_template else tokenizer_or_template
        self.setup = prepare_chat_tokenizer(self.tokenizer, ChatConfig(**settings))
        self.encoder = ConversationEncoder(self.tokenizer, ChatConfig(**settings), seq_len)

    def show(self, row):
        runs = groupby(zip(row.input_ids.tolist(), row.loss_mask, strict=True), key=lambda item: item[1])
        texts = [(target, self.tokenizer.decode([token for token, _ in run])) for target, run in runs]
        return "".join(f"«{text}»" if target else text for target, text in texts)

    def conversation(self, record):
        record = {"messages": record} if isinstance(record, list) else record
        return self.show(self.encoder.conversation(record).row)

    def targets(self, record):
        return [part.partition("»")[0] for part in self.conversation(record).split("«")[1:]]

    def pair(self, record):
        return [self.show(row) for row in self.encoder.pair(record).row.token_rows()]


def system(content):
    return {"role": "system", "content": content}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def installed_tokenizer(name):
    """With one of the published templates that TRL installs, and its tags as tokens."""
    trl = find_spec("trl")
    path = trl and Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"
    if not path or not path.exists():
        pytest.skip(f"TRL's {name} template is not installed")
    text = path.read_text()
    tags = set(re.findall(r"<[|｜]?/?[\w▁]+[|｜]?>|\[/?[A-Z_]{4,}\]", text))
    return make_tokenizer(text, control_tokens=sorted(tags))

"""Tiny models that take images, with their own processors, and plain training on one row at a time."""

import json
import random
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import ByteLevelBPETokenizer
from torch.nn import functional as F

FAMILIES = ["qwen3_vl", "gemma3", "qwen3_5", "llava", "smolvlm"]
WORDS = "a cat dog sees the red green house river".split()  # noqa: SIM905

_ENDS = {"eos_token": "<end>", "pad_token": "<pad>"}
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TOKENS = ["<start>", "<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>"]
_TEXT = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "initializer_range": 0.1}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": None}
_TEXT |= {"bos_token_id": None, "eos_token_id": None, "vocab_size": 320}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.1}
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_QWEN_VIT = _TOWER | {"depth": 2, "num_heads": 2, "num_position_embeddings": 16}
_AXES = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "mrope_section": [3, 3, 2],
    "partial_rotary_factor": 1.0,
}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}


def _template(content):
    return (
        "{% for m in messages %}<start>{{ m.role }}\n" + content + "<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    )


def _in_place(image, text="p.text"):
    parts = "{% if p.type == 'image' %}" + image + "{% else %}{{ " + text + " }}{% endif %}"
    return _template(
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        + parts
        + "{% endfor %}{% endif %}"
    )


# As LLaVA's: it writes a message's images first, and nothing of a content that is a string.
_IMAGES_FIRST = _template(
    "{% for p in m.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }}{% endfor %}"
)


def _tokenizer(**named):
    backend, special = ByteLevelBPETokenizer(), [*_ENDS.values(), *_TOKENS, *_QWEN_TOKENS, *_TILES]
    backend.train_from_iterator(
        [" ".join(WORDS), "\n\n\n"] * 2, 310, special_tokens=special, show_progress=False
    )
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, extra_special_tokens=named, **_ENDS
    )


def _without_video(kind):
    """Its video processor needs torchvision."""
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])
    return type(kind.__name__, (kind,), {"get_attributes": parts})


def processor_of(family):
    square = {"size": {"height": 16, "width": 16}}
    if family == "gemma3":
        tokenizer = _tokenizer(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
        template = _in_place("<boi>", "p.text | trim")
        return tf.Gemma3Processor(
            tf.Gemma3ImageProcessorPil(**square), tokenizer, template, image_seq_length=4
        )
    if family == "llava":
        images = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        return tf.LlavaProcessor(
            images, _tokenizer(), 4, "default", _IMAGES_FIRST, num_additional_image_tokens=1
        )
    if family == "smolvlm":
        images = tf.SmolVLMImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return _without_video(tf.SmolVLMProcessor)(images, _tokenizer(), None, 4, _in_place("<image>"))
    images = tf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    template = _in_place("<|vision_start|><|image_pad|><|vision_end|>")
    return _without_video(tf.Qwen3VLProcessor)(images, _tokenizer(), None, template)


def config_of(family, tokenizer, **changes):
    ids, text = tokenizer.convert_tokens_to_ids, _TEXT | changes
    if family == "gemma3":
        text |= {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
        return tf.Gemma3Config(
            text_config=text, vision_config=_VIT, mm_tokens_per_image=4, image_token_index=ids("<image>")
        )
    if family == "llava":
        return tf.LlavaConfig(
            text_config=tf.LlamaConfig(**text),
            vision_config=tf.CLIPVisionConfig(**_VIT),
            image_token_index=ids("<image>"),
        )
    if family == "smolvlm":
        return tf.SmolVLMConfig(
            text_config=tf.LlamaConfig(**text),
            vision_config=_VIT,
            image_token_id=ids("<image>"),
            pad_token_id=1,
        )
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    tower = _QWEN_VIT | {"out_hidden_size": text["hidden_size"]}
    if family == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return tf.AutoConfig.for_model(
        family,
        text_config=text | {"rope_parameters": dict(_AXES)} | (_DELTA_RULE if family == "qwen3_5" else {}),
        vision_config=tower | ({"deepstack_visual_indexes": [0]} if family != "qwen3_5" else {}),
        **dict(zip(names, ids(_QWEN_TOKENS), strict=True)),
    )


def save_family(family, folder, **changes):
    processor = processor_of(family)
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config_of(family, processor.tokenizer, **changes))
    for parameter in (each for each in model.parameters() if each.ndim == 1 or not each.any()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return {"model.path": str(folder)}


def load_whole(folder):
    return tf.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


def picture(seed, width=24, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def write_records(folder, counts=(1, 0, 2, 0, 0, 0, 1, 0, 0, 0, 0, 0)):
    """Conversations and pairs with so many images each. In batches of 4, only some ranks get any, or none."""
    generator, chats, pairs = random.Random(0), [], []
    Path(folder, "pictures").mkdir(parents=True)

    def phrase():
        return " ".join(generator.choices(WORDS, k=generator.randint(2, 7)))

    for row, count in enumerate(counts):
        names = [f"pictures/{row}-{index}.png" for index in range(count)]
        for index, name in enumerate(names):
            picture(10 * row + index, *[(24, 16), (8, 32), (32, 32)][(row + index) % 3]).save(folder / name)
        question = "".join(f"{phrase()}<image>" for _ in names) + phrase()
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": phrase()}]
        chats.append({"messages": turns, "images": names})
        pairs.append({"prompt": question, "chosen": phrase(), "rejected": phrase(), "images": names})
    for name, records in (("chats", chats), ("pairs", pairs)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return chats, pairs


def as_served(processor, folder, question, names, answer=None):
    """What the processor alone makes of a question, and perhaps its answer."""
    first, *rest = question.split("<image>")
    parts = [{"type": "text", "text": first}]
    parts += [part for text in rest for part in ({"type": "image"}, {"type": "text", "text": text})]
    turns = [{"role": "user", "content": parts}]
    turns += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    text = tf.ProcessorMixin.apply_chat_template(processor, turns, add_generation_prompt=not answer)
    images = [[Image.open(folder / name) for name in names]] if names else None
    return processor(text=[text], images=images, return_tensors="pt")


def answer_log_probs(model, processor, folder, question, names, answer):
    """Of the answer's tokens and the end of its turn."""
    start = as_served(processor, folder, question, names)["input_ids"].shape[1]
    inputs = as_served(processor, folder, question, names, answer)
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : -2]
    return -F.cross_entropy(logits, inputs["input_ids"][0, start:-1], reduction="none")

"""A tiny LLaVA learns to name the coloured shape in a picture, and then answers in plain `transformers`.

python examples/shapes.py
"""

import json
import os
import random
import sys
from pathlib import Path
from typing import Any

import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers

import megatrain

SIZE, PATCH, WIDTH = 24, 6, 64
COLOURS, SHAPES = ("red", "lime", "blue", "yellow"), ("square", "circle", "triangle")
QUESTION = "what is this ?"
TEMPLATE = (
    "{% for m in messages %}<turn> {{ m.role }} {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> {% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant {% endif %}"
)


def draw(generator: random.Random) -> tuple[Image.Image, str]:
    colour, shape, radius = generator.choice(COLOURS), generator.choice(SHAPES), generator.uniform(8, 10)
    x, y = (SIZE / 2 + generator.uniform(-1.5, 1.5) for _ in "xy")
    image = Image.new("RGB", (SIZE, SIZE), (generator.randrange(60),) * 3)
    pen, left, top, right, bottom = ImageDraw.Draw(image), x - radius, y - radius, x + radius, y + radius
    if shape == "triangle":
        pen.polygon([(x, top), (left, bottom), (right, bottom)], colour)
    else:
        (pen.rectangle if shape == "square" else pen.ellipse)((left, top, right, bottom), colour)
    return image, f"a {colour} {shape}"


def write_model(folder: Path) -> None:
    """An architecture without weights, and its processor."""
    special = ["<end>", "<turn>", "<image>", "<unknown>"]
    words = [*special, "user", "assistant", "a", *QUESTION.split(), *COLOURS, *SHAPES]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": SIZE}, crop_size=SIZE)
    processor = transformers.LlavaProcessor(images, tokenizer, PATCH, "default", TEMPLATE, "<image>", 1)
    processor.save_pretrained(folder)
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(
            vocab_size=len(words), bos_token_id=None, eos_token_id=0, **sizes
        ),
        vision_config=transformers.CLIPVisionConfig(image_size=SIZE, patch_size=PATCH, **sizes),
        image_token_index=words.index("<image>"),
        vision_feature_layer=-1,
    ).save_pretrained(folder)


def prepare(folder: Path) -> dict[str, Any]:
    """Write the model and the data, and give the run's settings."""
    write_model(folder / "model")
    generator = random.Random(0)
    with (folder / "shapes.jsonl").open("w") as file:
        for index in range(800):
            image, name = draw(generator)
            image.save(folder / f"{index}.png")
            record = {"prompt": f"<image>{QUESTION}", "completion": name, "images": [f"{index}.png"]}
            print(json.dumps(record), file=file)
    return {
        "model.path": str(folder / "model"),
        "model.from_scratch": True,
        "data.train": str(folder / "shapes.jsonl"),
        "images.tower": "trained",
        "train": {"batch_size": 16, "max_steps": 200},
        "optim.lr": 1.5e-3,
    }


def share_named_rightly(model_folder: Path, count: int = 100) -> float:
    """Of pictures that it has never seen. No megatrain is needed here."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_folder)
    processor, generator = transformers.AutoProcessor.from_pretrained(model_folder), random.Random(1)
    images, names = zip(*(draw(generator) for _ in range(count)), strict=True)
    question = {"type": "text", "text": QUESTION}
    chats = [[{"role": "user", "content": [{"type": "image", "image": each}, question]}] for each in images]
    inputs = processor.apply_chat_template(
        chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    replies = model.generate(**inputs, max_new_tokens=5)[:, inputs["input_ids"].shape[1] :]
    answers = processor.batch_decode(replies, skip_special_tokens=True)
    return sum(answer == name for answer, name in zip(answers, names, strict=True)) / count


if __name__ == "__main__":
    settings = prepare(Path(f"runs/shapes-data/{os.environ.get('RANK', 0)}"))
    outcome = megatrain.train("sft", settings, {"output_dir": "runs/shapes"}, sys.argv[1:])
    if outcome.final and os.environ.get("RANK", "0") == "0":
        print(f"It names {share_named_rightly(outcome.final):.0%} of new pictures rightly.")

"""What a demo's model says at the end."""

from collections.abc import Sequence
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from megatrain.config.messages import printable
from megatrain.models.seeds import seeded


def print_samples(folder: Path, prompts: Sequence[str], chat: bool) -> None:
    """Through plain `transformers`, as users will load the result."""
    transformers_logging.disable_progress_bar()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for prompt in prompts:
        if chat:
            turns = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
            options = {}
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
            options = {"do_sample": True, "temperature": 0.7, "min_new_tokens": 30}
        with seeded(model.device, "sample"):
            ids = model.generate(**inputs, max_new_tokens=60, **options)[0]
        text = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        print(printable(f"Sample: {prompt}{' ' * chat}{text}"))

"""Small task files for lm-evaluation-harness, one of each kind."""

import json
import random

import yaml

_WORDS = ["the", "a", "cat", "dog", "bird", "sees", "finds", "red", "green", "house", "river", "stone"]
_ACCURACY = [
    {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
]
_FIRST_WORD = [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": _ACCURACY,
    },
    "letter": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["a", "the", "cat"],
        "doc_to_target": "gold",
        "metric_list": _ACCURACY,
    },
    "cloze": {"output_type": "loglikelihood", "doc_to_target": " {{answer}}"},
    "document": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "num_fewshot": 0,
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 8},
        "filter_list": [
            {"name": "word", "filter": _FIRST_WORD},
            {"name": "whole", "filter": [{"function": "take_first"}]},
        ],
    },
}


def write_tasks(folder, items=7):
    generator = random.Random(0)

    def phrase(most):
        return " ".join(generator.choices(_WORDS, k=generator.randint(1, most)))

    rows = [
        {"query": phrase(9), "choices": [phrase(4) for _ in range(3)], "gold": index % 3}
        | {"answer": phrase(2), "text": phrase(150)}
        for index in range(items)
    ]
    (folder / "items.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_files": {"test": str(folder / "items.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "query"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | task))
    group = {"group": "both", "task": ["choice", "letter"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return rows

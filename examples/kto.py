"""KTO (Ethayarajh et al., 2024): tuning on replies that are each marked good or bad, with no pairs.

    python examples/kto.py --model.path MODEL --data.train rated.jsonl [--lora.rank 16] [--dpo.beta 0.1]

Each record has a `prompt`, a `completion` and a `label` of true or false.
"""

import sys
from typing import Any

import torch

import megatrain

LABELS = {"true": 1.0, "1": 1.0, "false": -1.0, "0": -1.0}  # A CSV file's values are text.


class Kto(megatrain.LanguageTask):
    uses_reference, dropout = True, False
    default_settings = {"optim.lr": 1e-6}  # noqa: RUF012
    kl = 0.0

    def encode(self, record: dict[str, Any]) -> Any:
        if (sign := LABELS.get(str(record["label"]).lower())) is None:
            raise ValueError(f"label must be true or false, not {record['label']!r}")
        exchange = {"prompt": record["prompt"], "completion": record["completion"]}
        return self.encode_conversation(exchange, sign=sign, **exchange)

    def weight(self, row: Any) -> int:
        return 1

    def collate(self, rows: list[Any]) -> Any:
        packed = super().collate(rows)
        return packed, self.reference.log_probs(packed), torch.tensor([row.extras["sign"] for row in rows])

    def loss(self, model: Any, batch: Any, step: megatrain.Step) -> dict[str, torch.Tensor]:
        packed, reference, signs = batch
        log_ratios = packed.sum_by_sequence(model.log_probs(packed) - reference)
        losses = 1 - torch.sigmoid(signs * self.config.dpo.beta * (log_ratios - self.kl))
        return {"loss": losses, "log_ratio": log_ratios, "kl": torch.full_like(losses, self.kl)}

    def estimate_kl(self, learner: Any, batch: Any) -> None:
        """From each prompt with the previous row's reply, over the global batch and so on any layout."""
        replies = learner.gather(batch, [row.extras["completion"] for row in batch.rows])
        places = list(replies)
        previous = dict(zip(places, places[-1:] + places[:-1], strict=True))
        rows = {}
        for place, row in zip(batch.indices, batch.rows, strict=True):
            record = {"prompt": row.extras["prompt"], "completion": replies[previous[place]], "label": True}
            if mismatched := self.encode(record).row:
                rows[place] = mismatched
        others = learner.batch_of(list(rows.values()), list(rows), batch.step)
        self.kl = max(0.0, learner.score(others).get("log_ratio", 0.0) / max(1, others.weight))

    def train_global_batch(self, learner: Any, batch: Any, *update: Any) -> Any:
        self.estimate_kl(learner, batch)
        return learner.train(batch, *update)

    def score_global_batch(self, learner: Any, batch: Any) -> dict[str, float]:
        self.estimate_kl(learner, batch)
        return learner.score(batch)


if __name__ == "__main__":
    megatrain.train(Kto(), sys.argv[1:])

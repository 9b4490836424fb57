"""Mixtures of experts trained in plain PyTorch, with each balancing rule written out token by token."""

import shutil

import torch
from transformers import AutoModelForCausalLM

from tests.architectures import load_plainly, tiny_config
from tests.reference import documents, global_batches, next_token_loss, train_plainly
from tests.runs import config_for


def saved_model(assets, name):
    """Its folder among the assets, made on first use."""
    folder = assets / name
    if not folder.exists():
        shutil.copytree(assets / "llama", folder, ignore=shutil.ignore_patterns("*.safetensors"))
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(tiny_config(name)).save_pretrained(folder)
    return str(folder)


class PlainBalancing:
    def __init__(self, model, rule, weight=0.5, z_weight=0.0, rate=0.0):
        self.model, self.rule, self.weight, self.z_weight, self.rate = model, rule, weight, z_weight, rate
        self.routers = [
            each for each in model.modules() if type(each).__name__.lower().endswith("topkrouter")
        ]
        for name, parameter in model.named_parameters():  # Loading forgets that a bias is frozen.
            parameter.requires_grad_("e_score" not in name)
        self.loads = []
        """For each step, by layer and expert."""

    def loss(self, model, rows):
        self.move_biases()
        earlier = self.loads[-1].float() if self.loads else torch.ones(len(self.routers), 4)
        self.loads.append(torch.zeros(len(self.routers), 4, dtype=torch.int64))
        total = 0
        for row in rows:
            logits_LTX, chosen_LTK = self._routed(row)
            self.loads[-1] += torch.stack([each.flatten().bincount(minlength=4) for each in chosen_LTK])
            term = self.z_weight * logits_LTX.logsumexp(-1).square().mean()
            if self.rule == "batch":
                shares_LX = 2 * earlier / earlier.sum(1, keepdim=True)
                term += self.weight * 4 * (shares_LX[:, None] * logits_LTX.softmax(-1)).sum(-1).mean()
            if self.rule == "row":
                shares_X = 2 * chosen_LTK.flatten().bincount(minlength=4) / chosen_LTK.numel()
                term += self.weight * 4 * (shares_X * logits_LTX.softmax(-1)).sum(-1).mean()
            total += term * row.loss_mask.sum()
        return next_token_loss(model, rows) + total / sum(row.loss_mask.sum() for row in rows)

    def move_biases(self):
        if self.rule == "bias" and self.loads:
            for bias, loads in zip(self.biases().values(), self.loads[-1], strict=True):
                bias.data += self.rate * (loads.float().mean() - loads).sign()

    def biases(self):
        return {name: each for name, each in self.model.state_dict().items() if "e_score" in name}

    def _routed(self, row):
        seen = [[] for _ in self.routers]
        hooks = [
            router.register_forward_hook(lambda _, __, output, own=own: own.append(output))
            for router, own in zip(self.routers, seen, strict=True)
        ]
        for ids, _ in documents(row):
            self.model(ids[None], use_cache=False)
        for hook in hooks:
            hook.remove()
        places = (0, next(at for at, each in enumerate(seen[0][0]) if not each.is_floating_point()))
        return (torch.stack([torch.cat([each[at] for each in own]) for own in seen]) for at in places)


def plain_mixture(settings, rule, **options):
    """What `train_plainly` gives, with the routing biases among its weights; and each step's loads."""
    config = config_for("pretrain", settings)
    balancing = PlainBalancing(load_plainly(config.model.path), rule, **options)
    start = {name: bias.clone() for name, bias in balancing.biases().items()}
    batches = global_batches("pretrain", config, config.train.max_steps)
    trained = train_plainly(balancing.model, batches, balancing.loss, config.optim)
    balancing.move_biases()
    trained.start |= start
    trained.weights |= balancing.biases()
    return trained, balancing.loads

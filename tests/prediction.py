"""Models with multi-token prediction layers as their makers store them, and training them by `MtpModel`."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.architectures import load_plainly, tiny_config
from tests.reference import documents, global_batches, next_token_loss, train_plainly
from tests.runs import column, config_for, relative_error

_SHARED = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _SHARED | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_LIKE = {
    "glm4_moe": ("qwen3", _SHARED | {"n_routed_experts": 4, "first_k_dense_replace": 1}),
    "qwen3_next": ("qwen3_5_text", _QWEN_EXPERTS),
    "qwen3_5_moe_text": ("qwen3_5_text", _QWEN_EXPERTS),
}


def config_of(family, **changes):
    if family not in _LIKE:
        return tiny_config(family, **changes)
    like, own = _LIKE[family]
    sizes = {key: each for key, each in vars(tiny_config(like)).items() if "layer_types" not in key}
    sizes = {
        key: each for key, each in sizes.items() if key.endswith(("size", "heads", "dim", "layers", "range"))
    }
    sizes |= {"layer_types": ["linear_attention", "full_attention"]} if "qwen" in family else {}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    return transformers.AutoConfig.for_model(family, **sizes | own | ids | changes)


def _places(family, number):
    """The keys of a layer's two input norms, its projection, its last norm and its block."""
    if family == "ernie4_5_moe":
        parts = ("emb_norm", "hidden_norm", "linear_proj", None, "block")
        return [part and f"model.mtp_{part}.0" for part in parts]
    if "qwen" in family:
        return [
            f"mtp.{each}"
            for each in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", "layers.0")
        ]
    return [
        f"model.layers.{number}{each}" for each in (".enorm", ".hnorm", ".eh_proj", ".shared_head.norm", "")
    ]


def saved_with_layers(assets, folder, family, layers=1, **changes):
    """Each layer's block is a block of another model of the family, under the keys that saving gives it."""
    shutil.copytree(assets / "llama", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    changes |= {} if "qwen" in family else {"num_nextn_predict_layers": layers}
    further = {}
    for seed in reversed(range(layers + 1)):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config_of(family, **changes)).save_pretrained(folder)
        tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
        if seed:
            *own, block = _places(family, 1 + seed)
            donor = f"model.layers.{0 if family == 'ernie4_5_moe' else 1}"
            further |= {key.replace(donor, block): each for key, each in tensors.items() if donor in key}
            for place, shape in zip(own, [(32,), (32,), (32, 64), (32,)], strict=True):
                further |= {f"{place}.weight": 0.1 * torch.randn(shape) + (len(shape) == 1)} if place else {}
    for number in range(2, 2 + layers) if family in ("deepseek_v3", "glm4_moe") else ():
        embeddings = tensors["model.embed_tokens.weight"]
        further[f"model.layers.{number}.embed_tokens.weight"] = embeddings.clone()
        further[f"model.layers.{number}.shared_head.head.weight"] = tensors.get(
            "lm_head.weight", embeddings
        ).clone()
    save_file(tensors | further, folder / "model.safetensors", {"format": "pt"})
    return {"model.path": str(folder)}


def load_for_drafts(folder):
    """`transformers` knows these layers' keys only at the released models' depths, and no count of Qwen's."""
    model = load_plainly(folder)
    model._keys_to_ignore_on_load_unexpected = ["mtp", r"model\.layers\.2", r"model\.layers\.3"]
    if not (str(folder).endswith("final") or hasattr(model.config, "num_mtp_layers")):  # A result states it.
        model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    return model


def load_both(folder):
    model = load_for_drafts(folder)
    further = MtpModel.from_pretrained(model)
    if model.config.model_type == "ernie4_5_moe":  # Loading makes a copy of the norm that they share.
        further.layers[0].post_norm = model.model.norm
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("e_score" not in name)
    return nn.ModuleDict({"own": model, "further": further})


def prediction_loss(both, rows):
    """The mean over depths of each one's mean cross-entropy, one document at a time."""
    by_depth = [[] for _ in both.further.layers]
    for ids, mask in (each for row in rows for each in documents(row)):
        hidden = both.own.model(ids[None], use_cache=False).last_hidden_state
        for depth, losses in enumerate(by_depth[: max(0, len(ids) - 2)], 1):
            positions = torch.arange(depth, len(ids))[None]
            hidden = both.further.forward_layer(depth - 1, hidden[:, :-1], positions, None, ids[None, depth:])
            logits = both.further.shared_head(hidden)[0, :-1]
            losses.append(F.cross_entropy(logits, ids[depth + 1 :], reduction="none")[mask[depth + 1 :]])
    return sum(torch.cat(losses).mean() for losses in by_depth) / len(by_depth)


def trained_plainly(stage, settings):
    """What `train_plainly` gives, and each step's prediction loss."""
    config, losses = config_for(stage, settings), []

    def loss_of(both, rows):
        losses.append(prediction_loss(both, rows))
        return next_token_loss(both.own, rows) + config.mtp.weight * losses[-1]

    batches = global_batches(stage, config, config.train.max_steps)
    trained = train_plainly(load_both(config.model.path), batches, loss_of, config.optim)
    return trained, [each.item() for each in losses]


def result_of(folder):
    """The exported weights as `transformers` reads them, under the names that `trained_plainly` has."""
    named = load_both(f"{folder}/final").named_parameters()
    return {name: each.detach() for name, each in named if each.requires_grad}


def assert_trained_as_plainly(run, plain, prediction_losses):
    folder = run["output_dir"]
    assert column(folder, "mtp_loss") == pytest.approx(prediction_losses, rel=1e-4), folder
    assert column(folder, "loss") == pytest.approx(plain.losses, rel=1e-4), folder
    assert column(folder, "grad_norm") == pytest.approx(plain.grad_norms, rel=1e-4), folder
    result = result_of(folder)
    for part in ("own", "further"):
        actual, expected = (
            {k: v for k, v in each.items() if k.startswith(part)} for each in (result, plain.weights)
        )
        assert relative_error(actual, expected, plain.start) < 1e-4, (folder, part)

"""Which optimizers there are, and the options of each."""

import difflib
from collections.abc import Mapping
from typing import Any

OPTIONS: dict[str, dict[str, Any]] = {
    "adamw": {"amsgrad": False},
    "muon": {"momentum": 0.95, "nesterov": True, "ns_steps": 5, "parameters": []},
    "sgd": {"momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "adam": {"amsgrad": False},
    "nadam": {"momentum_decay": 4e-3, "decoupled_weight_decay": False},
    "radam": {"decoupled_weight_decay": False},
    "adamax": {},
    "adadelta": {"rho": 0.9},
    "adagrad": {"lr_decay": 0.0, "initial_accumulator_value": 0.0},
    "rmsprop": {"alpha": 0.99, "momentum": 0.0, "centered": False},
}
"""Each optimizer's options, with their defaults."""

DECOUPLED_DECAY = ("adamw", "muon")
_WITHOUT = {"betas": ("sgd", "adadelta", "adagrad", "rmsprop"), "eps": ("sgd",)}
_OWN_KEYS = ("lr", "betas", "eps", "weight_decay")
_REFUSED = {
    "adafactor": "it keeps statistics of whole rows and columns, and a rank holds only part of a matrix",
    "lbfgs": "it searches along the whole gradient, running each batch several times",
    "sparseadam": "the engines' gradients are dense",
    "rprop": "it is made for full batches, and ignores the learning rate after its first step",
    "asgd": "its result is an average of the weights, which nothing here would evaluate or export",
}


def known_optimizer(value: str) -> str:
    name = value.lower()
    if name in OPTIONS:
        return name
    if name in _REFUSED:
        raise ValueError(f"{name} can't be used: {_REFUSED[name]}. The optimizers are {', '.join(OPTIONS)}")
    nearest = difflib.get_close_matches(name, OPTIONS, n=1)
    raise ValueError(f"did you mean {nearest[0]}?" if nearest else f"the optimizers are {', '.join(OPTIONS)}")


def takes(name: str, setting: str) -> bool:
    """Whether an optimizer has a use for `betas` or `eps`."""
    return name not in _WITHOUT[setting]


def check_options(name: str, options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if key in _OWN_KEYS:
            raise ValueError(f"set optim.{key}, not options.{key}")
        if key not in OPTIONS[name]:
            raise ValueError(f"{name} has no option {key!r}; it has {', '.join(OPTIONS[name]) or 'none'}")
        if expected := _expected_instead(value, OPTIONS[name][key]):
            raise ValueError(f"options.{key} takes {expected} (got {value!r})")
    given = OPTIONS[name] | dict(options)
    if too_large := [key for key in ("momentum", "rho", "alpha") if given.get(key, 0) >= 1]:
        raise ValueError(f"options.{too_large[0]} is a decay rate, so it must be below 1")
    if name == "sgd" and given["nesterov"] and (not given["momentum"] or given["dampening"]):
        raise ValueError("options.nesterov needs options.momentum above 0, and no dampening")


def _expected_instead(value: Any, default: Any) -> str | None:
    match default:
        case bool():
            return None if isinstance(value, bool) else "true or false"
        case int():
            return None if type(value) is int and 0 < value < 100 else "a whole number from 1 to 99"
        case float():
            return None if type(value) in (int, float) and 0 <= value < float("inf") else "a number from 0 up"
    fits = isinstance(value, list) and all(isinstance(each, str) for each in value)
    return None if fits else "a list of patterns"

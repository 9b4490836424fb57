"""Tasks of lm-evaluation-harness: their requests as token ids, and their scores from a model's answers.

Every use of the harness is here. It runs in one process, so a score doesn't depend on the ranks.
"""

import difflib
import io
import logging
import math
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length
from lm_eval.tasks import TaskManager

from megatrain.config.schema import Config, EvalConfig
from megatrain.distributed.agreement import describe
from megatrain.errors import UserError, listed
from megatrain.evaluation.requests import Answers, Generation, Requests
from megatrain.monitor.records import BENCHMARK, is_number

logger = logging.getLogger(__name__)

# The harness's own defaults, so that few-shot examples are the ones of published scores.
_PYTHON_SEED, _OTHER_SEED, _NEW_TOKENS = 0, 1234, 256
_BITS = "bits_per_byte"


class Suite:
    """Its requests are built once, and answered at every evaluation."""

    def __init__(self, config: Config, tokenizer: Any, architecture: Any) -> None:
        self._settings = settings = config.eval
        if settings.benchmark_chat and not tokenizer.chat_template:
            raise UserError("eval.benchmark_chat: the model has no chat template; remove the key")
        self._model = _Recorder(tokenizer, architecture, config.chat.template_kwargs)
        self._loaded = _load(settings)
        self._right_answers: dict[str, list[tuple[int, int]]] = {}
        """Each right answer's place among the likelihoods and its text's bytes, by task."""
        for name, task in self._loaded["tasks"].items():
            with _about(name):
                self._build(task)
                self._model.record(task.instances)
                self._right_answers[name] = list(self._find_right_answers(task))
        self.requests = self._model.requests
        self.higher_is_better: dict[str, bool | None] = {}
        """A trial on made-up answers gives the figures' names, and finds a metric that fails."""
        self.scores(
            Answers([(-1.0, False)] * len(self.requests.likelihoods), [""] * len(self.requests.generations))
        )

    def scores(self, answers: Answers) -> dict[str, float]:
        self._model.answers = answers
        for task in self._loaded["tasks"].values():
            for instance in task.instances:
                instance.resps, instance.filtered_resps = [], {}
        with _about(", ".join(self._settings.benchmarks)):
            results = evaluate(
                self._model,
                self._loaded,
                limit=self._settings.benchmark_limit,
                bootstrap_iters=0,
                log_samples=False,
            )
        scores: dict[str, float] = {}
        for name, figures in results["results"].items():
            named = {tuple(key.split(",", 1)): each for key, each in figures.items() if "," in key}
            has_filters = len({kind for _, kind in named}) > 1
            for (metric, kind), value in named.items():
                if not isinstance(value, str) and np.isscalar(value):
                    key = f"{BENCHMARK}{name}/{metric}" + f",{kind}" * has_filters
                    scores[key] = float(value)  # type: ignore[arg-type]
                    self.higher_is_better[key] = results["higher_is_better"].get(name, {}).get(metric)
            key, right = f"{BENCHMARK}{name}/{_BITS}", self._right_answers_of(name)
            if right and key not in scores:
                nats = -sum(answers.likelihoods[place][0] for place, _ in right)
                scores[key], self.higher_is_better[key] = nats / math.log(2) / sum(n for _, n in right), False
        return scores

    def _right_answers_of(self, name: str) -> list[tuple[int, int]]:
        group = self._loaded["groups"].get(name)
        names = [task.task_name for task in group.get_all_tasks()] if group else [name]
        return [each for task in names for each in self._right_answers[task]]

    def _build(self, task: Any) -> None:
        settings, own_shots = self._settings, task.get_config("num_fewshot")
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(
                "it runs code that the model writes, or has images; use the harness's own command"
            )
        if settings.benchmark_shots and own_shots == 0:
            logger.warning(
                "%s takes no examples, so eval.benchmark_shots doesn't apply to it.", task.task_name
            )
        is_set = settings.benchmark_shots is not None and own_shots != 0
        task.set_config(key="num_fewshot", value=settings.benchmark_shots if is_set else own_shots or 0)
        task.set_fewshot_seed(seed=_OTHER_SEED)
        with redirect_stderr(io.StringIO()):  # Its progress bar has no switch.
            task.build_all_requests(
                limit=settings.benchmark_limit,
                apply_chat_template=settings.benchmark_chat,
                fewshot_as_multiturn=True,
                chat_template=self._model.apply_chat_template if settings.benchmark_chat else None,
            )
        task.build_all_requests = lambda **_: None  # Or `evaluate` would build them again each time.

    def _find_right_answers(self, task: Any) -> Iterator[tuple[int, int]]:
        is_choice = task.OUTPUT_TYPE == "multiple_choice"
        unanswered = {instance.doc_id for instance in task.instances if is_choice}
        for instance in task.instances:
            if task.OUTPUT_TYPE == "generate_until":
                if text := self._reference_answer(task, instance.doc):
                    yield self._model.add_likelihood(instance.args[0], text), len(text.encode())
            elif instance.request_type == "loglikelihood" and instance.idx == (
                _right_choice(task, instance.doc) if is_choice else 0
            ):
                unanswered.discard(instance.doc_id)
                if text := instance.args[1]:
                    yield self._model.places[id(instance)][0], len(text.encode())
        if unanswered:
            logger.warning(
                "%s: the target of %d items is neither a choice nor its number, so they may count as wrong.",
                *(task.task_name, len(unanswered)),
            )

    def _reference_answer(self, task: Any, item: dict[str, Any]) -> str:
        if isinstance(task.config.doc_to_target, int):  # A placeholder, where an answer is judged by rules.
            return ""
        answer = task.doc_to_target(item)
        if task.config.doc_to_choice is not None and isinstance(answer, int):
            answer = task.doc_to_choice(item)[answer]
        answer = answer[0] if isinstance(answer, list) and answer else answer
        if not (is_number(answer) or (isinstance(answer, str) and answer)):
            return ""
        starts_reply = self._settings.benchmark_chat and not task.config.gen_prefix
        delimiter = "" if starts_reply or str(answer)[0].isspace() else task.config.target_delimiter
        return delimiter + str(answer)


def _right_choice(task: Any, item: dict[str, Any]) -> Any:
    right = task.doc_to_text(item) if getattr(task, "multiple_input", 0) else task.doc_to_target(item)
    right = right[0] if isinstance(right, list) and right else right
    choices = task.doc_to_choice(item) if isinstance(right, str) and hasattr(task, "doc_to_choice") else []
    return choices.index(right) if right in choices else right


class _Recorder(TemplateLM):
    """Notes each request, tokenized and cut as by the harness's `HFLM`, and later gives its answer."""

    def __init__(self, tokenizer: Any, architecture: Any, template_variables: dict[str, Any]) -> None:
        super().__init__()
        self.tokenizer, self._variables = tokenizer, template_variables
        self._positions = resolve_max_length(architecture, tokenizer)
        self._start = tokenizer.decode(self.prefix_token_id)
        self.requests, self.answers = Requests([], []), Answers([], [])
        self.places: dict[int, list[int]] = {}
        """The places among the requests of their kind, by the id of the harness's instance."""
        self._cut = 0
        self._ignored: set[str] = set()

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        adds = not string.startswith(self._start) if add_special_tokens is None else add_special_tokens
        return self.tokenizer.encode(string, add_special_tokens=adds, verbose=False)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending, **self._variables)

    def record(self, instances: Sequence[Any]) -> None:
        self._cut, self._ignored = 0, set()
        for instance in instances:
            if instance.request_type == "loglikelihood":
                places = [self.add_likelihood(*instance.args)]
            elif instance.request_type == "loglikelihood_rolling":
                windows = utils.get_rolling_token_windows(
                    self.tok_encode(instance.args[0]), self.prefix_token_id, self._positions, context_len=1
                )
                places = self._loglikelihood_tokens([(None, *utils.make_disjoint_window(w)) for w in windows])
            else:
                places = [self._add_generation(*instance.args) for _ in range(instance.repeats)]
            self.places[id(instance)] = places
        name = instances[0].task_name
        if self._cut:
            logger.warning(
                "%s: %d requests lose their start, to fit %d positions.", name, self._cut, self._positions
            )
        if self._ignored:
            logger.warning(
                "%s: the generation settings %s are not applied.", name, listed(sorted(self._ignored))
            )

    def add_likelihood(self, context: str, continuation: str) -> int:
        request = Instance("loglikelihood", {}, (context, continuation), 0)
        return super().loglikelihood([request], disable_tqdm=True)[0]

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[Any]:
        """Their places, not their answers."""
        known = self.requests.likelihoods
        for _texts, context, continuation in requests:
            room = self._positions + 1 - len(continuation)  # The last token is only predicted.
            self._cut += len(context) > room
            whole = (context + continuation)[-self._positions - 1 :]
            split = max(1, len(whole) - len(continuation))
            known.append((whole[:split], whole[split:]))
        return list(range(len(known) - len(requests), len(known)))

    def _add_generation(self, context: str, given: dict[str, Any]) -> int:
        options = dict(normalize_gen_kwargs(given, _NEW_TOKENS))
        length, ids = options.pop("max_gen_toks"), self.tok_encode(context) or [self.prefix_token_id]
        if length >= self._positions:
            raise UserError(
                f"its answers of {length} tokens leave no room in the model's {self._positions} positions"
            )
        self._cut += len(ids) + length > self._positions
        temperature = float(options.pop("temperature", 1.0)) * options.pop("do_sample")
        drawing = temperature, options.pop("top_k", None) or None, options.pop("top_p", 1.0)
        until = [each for each in options.pop("until") if each]
        self.requests.generations.append(Generation(ids[length - self._positions :], until, length, *drawing))
        self._ignored |= {key for key, value in options.items() if value not in (None, False, 1)}
        return len(self.requests.generations) - 1

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return [self.answers.likelihoods[self.places[id(each)][0]] for each in requests]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        return [sum(self.answers.likelihoods[at][0] for at in self.places[id(each)]) for each in requests]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """An instance comes once for each of its repeats."""
        remaining = {id(each): iter(self.places[id(each)]) for each in requests}
        return [
            postprocess_generated_text(self.answers.texts[at], self.requests.generations[at].until, None)
            for at in (next(remaining[id(each)]) for each in requests)
        ]


def _load(settings: EvalConfig) -> Any:
    names, folder = settings.benchmarks, settings.benchmark_dir and Path(settings.benchmark_dir).expanduser()
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not all(_is_within(manager, name) for name in names):  # Listing the harness's own tasks is slow.
        manager = TaskManager(include_path=folder)
    for name in (name for name in names if name not in manager.all_tasks):
        for file in sorted(folder.rglob("*.yaml")) if folder else ():
            with _about(str(file)):  # The harness passes over one that it can't read.
                yaml.compose(file.read_bytes(), yaml.SafeLoader)
        nearest = difflib.get_close_matches(name, manager.all_tasks, n=1, cutoff=0.75)
        own = "your own are NAME.yaml files in eval.benchmark_dir"
        hint = f"did you mean {nearest[0]}?" if nearest else own
        raise UserError(f"eval.benchmarks: there is no task {name!r}; {hint}")
    loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
    for name in dict.fromkeys(names):
        with _about(name):
            found = manager.load([name])
        loaded = {kind: own | found[kind] for kind, own in loaded.items()}
    return loaded


def _is_within(manager: Any, name: Any) -> bool:
    """Whether the manager has that task, or all of that group's members."""
    entry = manager.task_index.get(name) if isinstance(name, str) else None
    if entry and name in manager.all_groups:
        return all(_is_within(manager, member) for member in entry.cfg.get("task") or ())
    return entry is not None and name in manager.all_subtasks


@contextmanager
def _about(name: str) -> Iterator[None]:
    """It guards a task's own code, which may print, draw from the global generators, and fail in any way."""
    before = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_OTHER_SEED)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        cause = f" ({describe(error.__cause__)})" if error.__cause__ else ""  # `datasets` wraps a bad file's.
        raise UserError(f"eval.benchmarks: {name}: {describe(error)}{cause}") from None
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])

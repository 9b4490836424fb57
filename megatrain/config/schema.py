"""The configuration of a run. Stages change some of these defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from megatrain.config.chat import ChatConfig
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.config.data import DataConfig
from megatrain.config.durations import ClockTime, Duration, Interval, PositiveDuration, Span, TokenCount
from megatrain.config.images import ImagesConfig
from megatrain.config.kernels import KernelSetting
from megatrain.config.optimizers import DECOUPLED_DECAY, check_options, known_optimizer
from megatrain.config.rl import RlConfig
from megatrain.config.section import Section, one_or_many
from megatrain.errors import without_secrets

_PRECISION_ALIASES = {
    **dict.fromkeys(["32", "32_true", "float32", "float", "full", "no"], "fp32"),
    **dict.fromkeys(["bf16", "bfloat16", "amp_bfloat16", "bf16_mixed", "mixed_bf16"], "amp_bf16"),
    **dict.fromkeys(["16", "fp16", "float16", "half", "amp", "amp_float16", "16_mixed"], "amp_fp16"),
    **dict.fromkeys(["fp16_mixed", "mixed_fp16"], "amp_fp16"),
    **dict.fromkeys(["bf16_true", "true_bf16", "pure_bfloat16"], "pure_bf16"),
}


def canonical_precision(value: object) -> str:
    name = str(value).lower().replace("-", "_")
    return _PRECISION_ALIASES.get(name, name)


def _checkpointing_mode(value: object) -> object:
    return {True: "full", False: "none"}[value] if isinstance(value, bool) else value


def _resume_mode(value: object) -> object:
    return {True: "auto", False: "never"}[value] if isinstance(value, bool) else value


Share = Annotated[float, Field(ge=0, lt=1)]
PrecisionName = Literal["auto", "fp32", "amp_bf16", "amp_fp16", "pure_bf16"]


class ModelConfig(Section):
    path: str | None = None
    """A hub id, Hugging Face folder, `peft` adapter, run folder or checkpoint."""
    from_scratch: bool = False
    """Start from random weights. Only pretraining from a folder without weights implies it."""
    overrides: dict[str, JsonValue] = Field(default_factory=dict)
    """Changes to the architecture's config."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    allow_pickle: bool = False
    """Accept weights in PyTorch's pickle format where the model has no safetensors."""
    tokenizer: str | None = None
    """A folder, hub id or SentencePiece `.model` file; the model's own by default."""
    resize_embeddings: bool = False
    """Grow the embeddings if the tokenizer has more tokens than they have rows."""
    fast_path: bool = True
    """Use per-document attention and the fused loss where they agree with the model's own forward pass."""
    quantize: Literal["nf4"] | None = None
    """QLoRA: keep the blocks' frozen matrices in 4 bits. It needs `lora.rank`."""
    float8: bool | Literal["tensorwise", "rowwise", "mxfp8"] = False
    """Run the blocks' linear layers and experts in float8, by this recipe; `true` takes the fastest."""
    activation_checkpointing: Annotated[
        Literal["none", "selective", "full", "full_with_collectives"], BeforeValidator(_checkpointing_mode)
    ] = "none"
    """Recompute each block in backward: all but its matmuls and attention, or all of it. Only the last
    choice repeats the collectives of context and tensor parallelism, in place of keeping their results."""


class LoraConfig(Section):
    rank: PositiveInt | None = None
    """Train LoRA adapters of this rank instead of the weights."""
    alpha: PositiveFloat | None = None
    """The adapters' output is scaled by `alpha / rank`; twice the rank by default."""
    dropout: Share = 0.0
    """Dropout on the adapters' input."""
    targets: list[str] | str = "all-linear"
    """Names of the modules to adapt, or a regular expression, as `peft` takes them."""
    dora: bool = False
    """DoRA: also train the length of each row of an adapted weight, apart from its direction."""
    rslora: bool = False
    """Rank-stabilised LoRA: scale the adapters' output by `alpha / sqrt(rank)` instead."""


class MoeConfig(Section):
    balance: Literal["auto", "bias", "batch", "row", "none"] = "auto"
    """Load balancing: by the routing bias, or by an auxiliary loss on the batch's or each row's loads."""
    bias_rate: PositiveFloat = 0.001
    """How far an update moves the routing bias under `bias`."""
    loss_weight: PositiveFloat | None = None
    """The load-balancing loss's weight; the model's `router_aux_loss_coef` by default, or else 0.01."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the router z-loss."""


class MtpConfig(Section):
    layers: NonNegativeInt | None = None
    """The multi-token prediction layers that pretraining and SFT train; by default those the model has."""
    weight: NonNegativeFloat = 0.3
    """The weight of their mean cross-entropy in the loss; 0 carries them along untrained."""


class FsdpConfig(Section):
    sharding: Literal["full", "hybrid", "replicate"] = "full"
    """Shard over all ranks (FSDP), within groups that replicate each other (HSDP), or not at all (DDP)."""
    shard_size: PositiveInt | None = None
    """Ranks in a group under `hybrid`; those of one host by default."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    reshard_after_forward: bool = True
    """Free gathered weights after forward. False saves one gather and costs their memory."""


class ParallelConfig(Section):
    auto: bool = False
    """Take the planner's pick of degrees at each launch. `parallel: auto` says the same."""
    context: PositiveInt = 1
    """The degree of context parallelism (Ulysses). Data parallelism takes the ranks that are left over."""
    tensor: PositiveInt = 1
    """The degree of tensor parallelism, which splits each layer's heads and features, and the vocabulary."""
    expert: PositiveInt = 1
    """The degree of expert parallelism. Its ranks are data, context or tensor ranks too."""
    pipeline: PositiveInt = 1
    """The degree of pipeline parallelism."""
    virtual_stages: PositiveInt = 1
    """Stages on each pipeline rank: 1 for the 1F1B schedule, more for the interleaved one."""

    @property
    def degrees(self) -> dict[str, int]:
        return {
            "context": self.context,
            "tensor": self.tensor,
            "expert": self.expert,
            "pipeline": self.pipeline,
        }

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes along which the model is split."""
        return tuple(axis for axis, degree in self.degrees.items() if degree > 1)

    @property
    def ranks_per_layer(self) -> int:
        return max(self.tensor, self.expert)

    @property
    def ranks_per_row(self) -> int:
        return self.context * self.tensor * self.pipeline

    @model_validator(mode="before")
    @classmethod
    def _auto_in_one_word(cls, given: object) -> object:
        if isinstance(given, str) and given != "auto":
            raise ValueError("write auto, or degrees such as {context: 2}")
        return {"auto": True} if given == "auto" else given

    @model_validator(mode="after")
    def _auto_picks_every_degree(self) -> Self:
        if self.auto and max(self.virtual_stages, *self.degrees.values()) > 1:
            raise ValueError("auto picks every degree; remove it, or the degrees")
        return self


class DistributedConfig(Section):
    timeout: ClockTime = Span(1800, "seconds")
    """How long a collective may wait for the other ranks."""


class TrainConfig(Section):
    batch_size: PositiveInt = 64
    """The global batch: rows per update, over all ranks."""
    batch_ramp: dict[PositiveInt, PositiveInt] = Field(default_factory=dict)
    """Other batch sizes for the start, as `{last step: size}`; `batch_size` holds after them."""
    micro_batch_size: PositiveInt | Literal["auto"] = "auto"
    """The most rows in one rank's forward pass."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in one rank's forward pass; a longer row runs alone."""
    max_steps: PositiveInt | None = None
    """The run's length in steps. Of several lengths the first reached ends the run; with none, one epoch."""
    epochs: PositiveFloat | None = None
    """The run's length in passes over the data."""
    max_tokens: Annotated[TokenCount, Field(gt=0)] | None = None
    """The run's length in tokens, such as `2B`."""
    stop_after: NonNegativeInt | None = None
    """Save and exit at this step, with the schedule unchanged."""
    time_limit: ClockTime | None = None
    """Save and exit when this launch has run so long."""
    skip_batches: list[tuple[PositiveInt, PositiveInt]] = Field(default_factory=list)
    """Ranges of steps, `[[first, last], ...]`, whose batches are consumed without an update."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, the squared log-partition of the logits."""

    def batch_size_at(self, step: int) -> int:
        ends = [end for end in self.batch_ramp if step <= end]
        return self.batch_ramp[min(ends)] if ends else self.batch_size

    @model_validator(mode="after")
    def _ranges_run_forwards(self) -> Self:
        if any(first > last for first, last in self.skip_batches):
            raise ValueError("each range of skip_batches is [first, last], with first <= last")
        return self


class OptimConfig(Section):
    name: Annotated[str, AfterValidator(known_optimizer)] = "adamw"
    """`adamw`, `muon`, `sgd`, `adam`, `nadam`, `radam`, `adamax`, `adadelta`, `adagrad` or `rmsprop`."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """That optimizer's own options, such as `{momentum: 0.9}`."""
    lr: NonNegativeFloat = 3e-4
    """The peak learning rate."""
    lr_scales: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """Factors of the rate by pattern of parameter names, such as `{"*embed*": 0.1}`."""
    base_width: PositiveInt | None = None
    """Turns on µP: `lr` and `weight_decay` then mean at any hidden size what they mean at this one."""
    base_depth: PositiveInt | None = None
    """With `base_width`, they also mean at any number of blocks what they mean at this one."""
    betas: tuple[Share, Share] = (0.9, 0.95)
    """Decay rates of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0.1
    """Weight decay, which norms and biases don't get. 0 by default outside `adamw` and `muon`."""
    clip: NonNegativeFloat | None = 1.0
    """The largest gradient norm; 0 or null turns clipping off."""
    schedule: Literal["cosine", "linear", "constant", "inverse_sqrt", "wsd"] = "cosine"
    """The learning-rate schedule. `wsd` (warmup-stable-decay) holds the peak, then falls linearly."""
    warmup: Duration = Span(0, "steps")
    """The length of the linear rise to the peak."""
    decay: Duration = Span(10, "percent")
    """The length of the final fall under `wsd`."""
    min_lr: NonNegativeFloat = 0.0
    """The floor that the rate falls to."""
    average: PositiveDuration | None = None
    """Keep a moving average (EMA) of the weights over this duration, such as `5%`."""

    @model_validator(mode="before")
    @classmethod
    def _no_penalty_unless_asked(cls, given: object) -> object:
        """The other optimizers add the decay to the gradient, where 0.1 would swamp it."""
        if isinstance(given, dict) and str(given.get("name", "adamw")).lower() not in DECOUPLED_DECAY:
            return {"weight_decay": 0.0} | given
        return given

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        check_options(self.name, self.options)
        return self

    @model_validator(mode="after")
    def _can_be_scaled(self) -> Self:
        if self.base_depth and not self.base_width:
            raise ValueError("base_depth is part of µP; set base_width too")
        if self.base_width and self.name not in DECOUPLED_DECAY:
            raise ValueError(f"base_width has rules for adamw and muon, and none for {self.name}")
        return self

    @model_validator(mode="after")
    def _floor_is_below_peak(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr})")
        return self


class GuardConfig(Section):
    spikes: bool = False
    """Skip an update that spikes. One that isn't finite is always skipped."""
    sigma: PositiveFloat | None = None
    """A spike is a loss or gradient norm this many standard deviations above the recent ones."""
    factor: Annotated[float, Field(gt=1)] = 5.0
    """A loss above this multiple of its moving average is a spike too."""
    smoothing: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The weight of the newest step in the moving average and in the standard deviations."""
    start: NonNegativeInt = 100
    """The first step that can count as a spike, counted afresh on new data. With `sigma` it is 10."""
    max_skips: PositiveInt = 20
    """This many skips in a row stop the run, unless only `sigma` asked for them."""
    rollbacks: NonNegativeInt = 2
    """With `sigma`, how often a run goes back from one divergence before it stops."""
    replay: bool = False
    """Run a suspicious step again on other ranks, to tell a faulty device from the data."""

    @model_validator(mode="before")
    @classmethod
    def _sigma_asks_for_spikes(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("sigma"):
            return {"spikes": True, "start": 10} | given
        return given


class EvalConfig(Section):
    every: Interval | None = Span(500, "steps")
    """How often to evaluate. A run also evaluates when it ends."""
    max_batches: PositiveInt | None = None
    """The most global batches per evaluation set; null reads all."""
    benchmarks: Annotated[list[str], BeforeValidator(one_or_many)] = Field(default_factory=list)
    """Tasks or groups of lm-evaluation-harness, to score with each evaluation."""
    benchmark_dir: str | None = None
    """A folder of your own task files."""
    benchmark_limit: PositiveInt | None = None
    """The most items of each task."""
    benchmark_shots: NonNegativeInt | None = None
    """Few-shot examples before each item; the task's own number by default."""
    benchmark_chat: bool = False
    """Put the items through the chat template, with the examples as earlier turns."""

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        options = self.benchmark_dir, self.benchmark_limit, self.benchmark_shots, self.benchmark_chat or None
        if not self.benchmarks and any(each is not None for each in options):
            raise ValueError("the benchmark_ keys would do nothing; name the tasks in eval.benchmarks")
        return self


class LogConfig(Section):
    every: Interval = Span(10, "steps")
    """How often to log. The first and last step, and skipped steps, are always logged."""
    layers_every: Interval | None = None
    """How often to write each block's and matrix's gradient norm and weight, update and output sizes."""
    tensorboard: bool = True
    """Write TensorBoard events."""
    sample_every: Interval | None = Span(500, "steps")
    """How often to answer `prompts`, or to call your own task's `sample`. A run also samples when it ends."""
    prompts: Annotated[list[str], BeforeValidator(one_or_many)] = Field(default_factory=list)
    """Texts for the model to continue during training; in the chat stages, a user's messages to answer."""
    sample_tokens: PositiveInt = 64
    """The longest answer to one of `prompts`."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak in the run's precision, for `mfu`. Common GPUs' 16-bit peaks are built in."""
    profile: tuple[PositiveInt, PositiveInt] | None = None
    """Trace these steps, `[first, last]`, on the first rank with PyTorch's profiler."""
    trackers: Annotated[list[Literal["wandb", "aim"]], BeforeValidator(one_or_many)] = Field(
        default_factory=list
    )
    """Also log to Weights & Biases, Aim or both."""
    project: str = "megatrain"
    """The Weights & Biases project, and the Aim experiment."""
    entity: str | None = None
    """The Weights & Biases team or user; your default one otherwise."""
    run_name: str | None = None
    """The run's name in the trackers; its folder's by default."""
    upload: Literal["final", "checkpoints"] | None = None
    """Give the trackers the final model, or the checkpoints as well."""
    aim_repo: str | None = None
    """Aim's folder or `aim://` server; the working folder by default."""
    aim_artifacts: str | None = None
    """The folder or `s3://` URL where Aim keeps uploads."""

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.profile and self.profile[0] > self.profile[1]:
            raise ValueError("profile is [first, last], with first <= last")
        if self.entity and "wandb" not in self.trackers:
            raise ValueError("entity is for Weights & Biases; set log.trackers: wandb")
        if self.upload and not self.trackers:
            raise ValueError("upload needs somewhere to go; set log.trackers")
        if self.upload and "aim" in self.trackers and not self.aim_artifacts:
            raise ValueError("Aim keeps uploads outside its repository; set log.aim_artifacts")
        return self


class DpoConfig(Section):
    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    """DPO's own loss, IPO, or SimPO, which needs no reference model."""
    beta: PositiveFloat = 0.1
    """The scale of the implicit reward; 2 by default under `simpo`."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The chance that a pair's preference is the wrong way round."""
    simpo_gamma: NonNegativeFloat = 0.5
    """SimPO's target margin."""
    sft_weight: NonNegativeFloat = 0.0
    """Weight of the chosen answer's mean negative log-likelihood in the loss."""


class DistillConfig(Section):
    teacher: str | None = None
    """The model to learn from: anything that `model.path` takes."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """The KL divergence under the teacher's distribution, under the student's, or the Jensen-Shannon one."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits in the divergence."""
    on_policy: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of rows whose reply the student writes itself, with the sampler that `rl` describes."""
    sft_weight: NonNegativeFloat = 0.0
    """Weight of the student's cross-entropy on the data's tokens in the loss."""
    rows: Literal["auto", "conversations", "text"] = "auto"
    """Make rows as SFT does, or pack text as pretraining does. `auto` goes by the first record."""

    @model_validator(mode="after")
    def _labels_come_from_data(self) -> Self:
        if self.on_policy and self.sft_weight:
            raise ValueError("sft_weight would train the student on its own replies; remove it or on_policy")
        return self


class Config(Section):
    output_dir: str = "runs/train"
    """The run folder; `runs/STAGE` by default."""
    seed: NonNegativeInt = 0
    """Seeds the initial weights, the data order and every random draw."""
    resume: Annotated[str, BeforeValidator(_resume_mode)] = "auto"
    """Whether to resume: `auto`, `never`, `required`, or the path of a checkpoint to branch from."""
    new_data: Literal["continue"] | bool = False
    """Accept changed data on a resume: `true` reads it from its start, `continue` keeps the place."""
    compile: Literal["auto"] | bool = "auto"
    """Run `torch.compile` on each block. `auto` compiles where the run is long enough to gain."""
    kernels: KernelSetting = "auto"
    """`auto` takes the fastest kernels that agree with plain fp32, and `plain` takes plain PyTorch. A mapping
    names a kernel for an operation, as in `{attention: cudnn}`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The kind of device; `auto` takes CUDA if there is a GPU."""
    engine: Literal["fsdp", "deepspeed"] = "fsdp"
    """The library that shards the model."""
    ds_config: str | None = None
    """A DeepSpeed JSON file, or the name of a shipped one. Implies `engine: deepspeed`."""
    precision: Annotated[PrecisionName, BeforeValidator(canonical_precision)] = "auto"
    """Mixed precision; `auto` takes `amp_bf16` where the hardware has it, else `fp32`."""
    tf32: bool = True
    """Let fp32 matrix products on a GPU use TensorFloat-32."""
    model: ModelConfig = Field(default_factory=ModelConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    moe: MoeConfig = Field(default_factory=MoeConfig)
    mtp: MtpConfig = Field(default_factory=MtpConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    chat: ChatConfig = Field(default_factory=ChatConfig)
    images: ImagesConfig = Field(default_factory=ImagesConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    optim: OptimConfig = Field(default_factory=OptimConfig)
    guard: GuardConfig = Field(default_factory=GuardConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    fsdp: FsdpConfig = Field(default_factory=FsdpConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    distributed: DistributedConfig = Field(default_factory=DistributedConfig)
    dpo: DpoConfig = Field(default_factory=DpoConfig)
    distill: DistillConfig = Field(default_factory=DistillConfig)
    rl: RlConfig = Field(default_factory=RlConfig)

    @model_serializer(mode="wrap", when_used="json")
    def _without_secrets(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """The settings leave the process as JSON, for the run folder, checkpoints and trackers."""
        return without_secrets(serialize(self))

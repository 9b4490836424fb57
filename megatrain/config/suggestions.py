"""What an unknown key may have meant: a misspelling of ours, or the Trainer's or TRL's name for it."""

import difflib

_CLOSE = 0.75
THEIR_NAMES = {
    "model.path": "model_name_or_path",
    "model.revision": "model_revision",
    "model.tokenizer": "tokenizer_name tokenizer_name_or_path processing_class",
    "model.activation_checkpointing": "gradient_checkpointing",
    "model.quantize": "load_in_4bit bnb_4bit_quant_type quantization_config",
    "lora.dora": "use_dora",
    "lora.rslora": "use_rslora",
    "lora.rank": "lora_r r peft_config use_peft",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targets": "target_modules lora_target_modules",
    "data.train": "dataset dataset_name train_dataset train_file",
    "data.eval": "eval_dataset validation_file",
    "data.fields": "dataset_text_field",
    "data.seq_len": "max_length max_seq_length max_prompt_length block_size",
    "data.workers": "dataloader_num_workers dataset_num_proc",
    "data.shuffle": "shuffle_dataset",
    "chat.train_on": "assistant_only_loss completion_only_loss",
    "chat.template": "chat_template chat_template_path",
    "chat.template_kwargs": "chat_template_kwargs",
    "train.batch_size": "gradient_accumulation_steps train_batch_size generation_batch_size",
    "train.micro_batch_size": "per_device_train_batch_size per_device_eval_batch_size",
    "train.epochs": "num_train_epochs",
    "optim.lr": "learning_rate",
    "optim.schedule": "lr_scheduler_type",
    "optim.warmup": "warmup_steps warmup_ratio",
    "optim.clip": "max_grad_norm",
    "optim.betas": "adam_beta1 adam_beta2",
    "optim.eps": "adam_epsilon",
    "optim.options": "optim_args",
    "precision": "bf16 fp16 dtype torch_dtype",
    "compile": "torch_compile",
    "device": "use_cpu",
    "seed": "data_seed",
    "resume": "resume_from_checkpoint overwrite_output_dir",
    "distributed.timeout": "ddp_timeout",
    "checkpoint.every": "save_steps save_strategy",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.keep_best": "load_best_model_at_end metric_for_best_model",
    "eval.every": "eval_steps eval_strategy",
    "log.every": "logging_steps logging_strategy",
    "log.trackers": "report_to",
    "dpo.loss": "loss_type",
    "distill.teacher": "teacher_model teacher_model_name_or_path",
    "distill.on_policy": "lmbda",
    "rl.reward": "reward_funcs reward_weights",
    "rl.algorithm": "loss_type importance_sampling_level",
    "rl.group_size": "num_generations",
    "rl.max_new_tokens": "max_completion_length",
    "rl.kl": "beta kl_coef",
    "rl.clip": "epsilon cliprange",
    "rl.clip_high": "epsilon_high",
    "rl.epochs": "num_iterations num_ppo_epochs",
    "rl.normalize_advantages": "scale_rewards",
    "rl.importance_cap": "vllm_importance_sampling_correction vllm_importance_sampling_clip_max",
    "rl.environment": "environment_factory",
    "rl.max_turns": "max_tool_calling_iterations",
    "rl.server": "use_vllm vllm_mode vllm_server_base_url vllm_server_host",
    "rl.mask_truncated": "mask_truncated_completions",
}


def suggestion(key: str, known: list[str]) -> str:
    """The end of an error message; empty if no key is close."""
    section, _, leaf = key.replace("-", "_").rpartition(".")
    meant = [name for name in known if _leaf(name) == leaf or leaf in THEIR_NAMES.get(name, "").split()]
    if not meant:
        # By the last word, or a long section's name would make all of its keys look alike.
        close = difflib.get_close_matches(leaf, map(_leaf, known), n=len(known), cutoff=_CLOSE)
        meant = [name for word in close for name in known if _leaf(name) == word]
        meant = [name for name in known if name.replace(".", "_") == leaf] or meant
        meant = meant or [name for name in known if _leaf(name).startswith(f"{leaf}_")]
        return _asking(([name for name in meant if _is_in(name, section)] or meant)[:1])
    return _asking([name for name in meant if _is_in(name, section)] or meant)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_in(name: str, section: str) -> bool:
    return name.rpartition(".")[0] == section


def _asking(names: list[str]) -> str:
    return f"; did you mean {' or '.join(names)}?" if names else ""

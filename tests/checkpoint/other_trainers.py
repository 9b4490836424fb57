"""Run on two gloo ranks: trains with native DeepSpeed and FSDP, and saves as each of them does."""

import json
import os
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from megatrain.distributed.agreement import Ranks
from tests.checkpoint.saving import start_save, store_at
from tests.checkpoint.tiny_models import VOCABULARY, tiny_model

STEPS = 2
FROZEN = "model.layers.0.mlp.up_proj.weight"
ZERO = {
    "zero1": {"stage": 1},
    "zero1_elastic": {"stage": 1, "elastic_checkpoint": True},
    "zero2": {"stage": 2, "round_robin_gradients": True},
    "zero2_aligned": {"stage": 2, "parameter_alignment": True},
    "zero3": {"stage": 3},
    "zero3_subgroups": {"stage": 3, "sub_group_size": 500},
}


def new_model():
    # Odd sizes, so that the ranks' pieces need padding.
    model = tiny_model(
        "tied", hidden_size=15, num_attention_heads=1, head_dim=6, intermediate_size=11
    ).train()
    model.get_parameter(FROZEN).requires_grad_(False)
    return model


def new_optimizer(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=1e-2, eps=1e-4)


def loss_of(model, step):
    tokens = torch.randint(2, VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(step))
    return model(input_ids=tokens, labels=tokens).loss


def train(model):
    optimizer = new_optimizer(model)
    for step in range(STEPS):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def save_zero(out, zero, bf16=False):
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    model = new_model()
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_optimization": zero | buckets,
    }
    config["bf16"] = {"enabled": bf16}
    # DeepSpeed would spend most of a minute compiling a faster all-reduce.
    with patch("deepspeed.comm.torch.build_shm_op", lambda: None):
        engine, *_ = deepspeed.initialize(model=model, optimizer=new_optimizer(model), config=config)
    for step in range(STEPS):
        engine.backward(loss_of(engine, step))
        engine.step()
    # As the Hugging Face Trainer lays out a checkpoint.
    engine.save_checkpoint(str(out))
    if dist.get_rank() == 0:
        (out / "trainer_state.json").write_text(json.dumps({"global_step": STEPS}))
        torch.save(get_fp32_state_dict_from_zero_checkpoint(str(out)), out / "consolidated.pt")
    engine.destroy()


def save_fsdp(out):
    model, mesh = new_model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = train(model)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": state}, "epoch": 3}, checkpoint_id=out / "dcp_nested")
    dcp.save({**weights, "optimizer": state, "random": torch.get_rng_state()}, checkpoint_id=out / "dcp_flat")
    dcp.save({"model": weights}, checkpoint_id=out / "accelerate_sharded/pytorch_model_fsdp_0")
    dcp.save({"optimizer": state}, checkpoint_id=out / "accelerate_sharded/optimizer_0")
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        (out / "accelerate_full").mkdir()
        torch.save(weights, out / "accelerate_full/pytorch_model_fsdp.bin")
        torch.save(state, out / "accelerate_full/optimizer.bin")


def save_ours(out):
    ranks = Ranks(dist.get_rank(), dist.get_world_size())
    with store_at(out, ranks, keep=1) as store:
        for step in (1, 2):
            start_save(store, step, ranks)
        store.wait()
        assert store.newest_usable().state["progress"]["step"] == 2


def save_all(folder):
    os.environ["LOCAL_SIZE"] = "2"
    dist.init_process_group("gloo")
    save_ours(folder / "ours")
    save_fsdp(folder)
    for name, settings in ZERO.items():
        save_zero(folder / name, settings)
    for stage in (2, 3):
        save_zero(folder / f"zero{stage}_bf16", {"stage": stage}, bf16=True)
    dist.destroy_process_group()

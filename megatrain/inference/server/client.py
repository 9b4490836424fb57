"""One vLLM server's routes. `tests/inference/server/test_contract.py` states what is asked of them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from megatrain.errors import UserError, one_line
from megatrain.inference.interface import Completion, SamplingRules
from megatrain.io.storage import shown_path
from megatrain.kernels.packing import Ids

ADAPTER_NAME = "megatrain-policy"
_QUICK_S = 30
# Below the server's own 5 s, so that no request meets a connection just as that closes it.
_KEEP_ALIVE_S = 2
_CONTROL_FLAGS = "start it with VLLM_SERVER_DEV_MODE=1"
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The only values that vLLM's `--max-lora-rank` takes."""


class ServerError(Exception):
    """Trying again, or elsewhere, may help."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(frozen=True)
class AdapterFormat:
    rank: int
    """The largest of any layer."""
    has_fused_experts: bool = False

    @property
    def advice(self) -> str:
        return (
            "for this adapter, start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --api-server-count 1 "
            f"--enable-lora --max-lora-rank {min(each for each in LORA_RANKS if each >= self.rank)}"
            + " --enable-mixed-moe-lora-format"
            * self.has_fused_experts
        )


@dataclass(frozen=True)
class Weights:
    folder: Path
    label: str
    """No other weights have it, in this launch or another."""
    adapter: AdapterFormat | None = None


class Server:
    """Its coroutines run on one event loop."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self._url, self._timeout_s = url.rstrip("/").removesuffix("/v1"), timeout_s
        self.name = shown_path(url)
        self._session: aiohttp.ClientSession | None = None
        self._model: str | None = None
        self.longest = math.inf
        """Its limit on a prompt and a completion together."""

    async def describe(self) -> None:
        try:
            models = (await self._call("GET", "/v1/models", timeout_s=_QUICK_S))["data"]
            base = next(each for each in models if not each.get("parent"))
            self._model, self.longest = base["id"], base.get("max_model_len") or math.inf
        except (KeyError, TypeError, AttributeError, StopIteration):
            raise ServerError("it lists no model, as vLLM would") from None

    async def load(self, weights: Weights, in_flight: str = "abort") -> None:
        """`in_flight` is what happens to requests that are running: `abort`, or `keep` to go on after it."""
        await self.describe()
        await self._control(f"/pause?mode={in_flight}")
        try:
            if weights.adapter:
                adapter = {"lora_name": ADAPTER_NAME, "lora_path": str(weights.folder), "load_inplace": True}
                adapter["is_3d_lora_weight"] = weights.adapter.has_fused_experts
                await self._control("/v1/load_lora_adapter", adapter, weights.adapter.advice)
            else:
                path = {"weights_path": str(weights.folder)}
                await self._control("/collective_rpc", {"method": "reload_weights", "kwargs": path})
        except (UserError, ServerError) as error:
            if isinstance(error, UserError) or error.status:  # It is there, and mustn't stay paused.
                await self._control("/resume")
            raise
        cleared = await self._control("/reset_prefix_cache")
        if in_flight == "abort" and isinstance(cleared, dict) and cleared.get("success") is False:
            raise ServerError("it couldn't clear its prefix cache")
        if await self.label() is not None:
            await self._control("/update_weight_version", {"new_version": weights.label})
        await self._control("/resume")

    async def label(self) -> str | None:
        """The label of the weights that it holds, or None from a release of vLLM that keeps none."""
        try:
            return str((await self._call("GET", "/weight_info"))["weight_version"])
        except ServerError as error:
            if error.status == 404:
                return None
            raise

    async def complete(self, prompt: Ids, seed: int, rules: SamplingRules, is_adapter: bool) -> Completion:
        if self._model is None:
            await self.describe()
        if len(prompt) >= self.longest:
            raise UserError(
                f"rl.server: {self.name} can't continue {len(prompt)} tokens; raise its --max-model-len"
            )
        limit = int(min(rules.max_new_tokens, self.longest - len(prompt)))
        request = {
            "model": ADAPTER_NAME if is_adapter else self._model,
            "prompt": prompt.tolist(),
            "seed": seed,
            "max_tokens": limit,
            "stop_token_ids": list(rules.stop_ids),
            "return_token_ids": True,
            "logprobs": 0,
            # All of these are given, so that none is taken from the model's folder.
            "temperature": rules.temperature,
            "top_k": rules.top_k or -1,
            "top_p": rules.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "ignore_eos": True,
        }
        try:
            choice = (await self._call("POST", "/v1/completions", request))["choices"][0]
            ids = np.array(choice["token_ids"], np.int64)
            log_probs = np.array(choice["logprobs"]["token_logprobs"], np.float32)
            reason = choice["finish_reason"]
        except (KeyError, IndexError, TypeError, ValueError):
            raise ServerError("its reply has no token ids with log-probabilities") from None
        except ServerError as error:
            if error.status == 400:
                raise UserError(f"rl.server: {self.name} refuses our request: {error}") from None
            raise
        if (
            reason not in ("stop", "length")
            or not 0 < len(ids) == len(log_probs)
            or np.isnan(log_probs).any()
        ):
            raise ServerError(f"it broke off a completion ({one_line(str(reason))})")
        truncated = ids[-1] not in rules.stop_ids
        if truncated and len(ids) < limit:
            raise UserError(
                f"rl.server: {self.name} ended a completion by its own rule, after {len(ids)} of {limit} "
                "tokens; start it with --generation-config vllm"
            )
        return Completion(ids, log_probs, truncated)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _control(self, route: str, body: Any = None, advice: str = _CONTROL_FLAGS) -> Any:
        try:
            return await self._call("POST", route, body)
        except ServerError as error:
            if error.status in (400, 404):
                raise UserError(f"rl.server: {self.name}: {error}; {advice}") from None
            raise

    async def _call(self, method: str, route: str, body: Any = None, timeout_s: float = math.inf) -> Any:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
            self._session = aiohttp.ClientSession(connector=connector)
        limit = aiohttp.ClientTimeout(min(timeout_s, self._timeout_s), sock_connect=_QUICK_S)
        try:
            async with self._session.request(method, self._url + route, json=body, timeout=limit) as reply:
                text = await reply.text(errors="replace")
        except TimeoutError:
            raise ServerError(f"it didn't answer {route} in time (rl.server_timeout)") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(
                f"the connection failed: {type(error).__name__}({shown_path(str(error))})"
            ) from None
        if reply.status != 200:
            raise ServerError(f"{route} gave {reply.status} {one_line(text[:300])}", reply.status)
        try:
            return json.loads(text)
        except ValueError:
            return text

"""A server with the routes and habits of vLLM that `test_contract.py` states, on plain `transformers`."""

import json
import threading
from copy import deepcopy
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

# Loading changes PyTorch's global state for a while.
_LOADING = threading.RLock()


@cache
def _pristine(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval()


class StandIn(ThreadingHTTPServer):
    """`on_completion` is called before each one, and may restart or stop the server.

    An adapter's layers with `skipped` in their names aren't applied.
    """

    request_queue_size, is_stalled = 256, False

    def __init__(self, folder, *, processed=True, control=True, labels=True, most_tokens=None, longest=2048):
        super().__init__(("127.0.0.1", 0), Routes)
        self.url, self.folder = f"http://127.0.0.1:{self.server_port}", folder
        self.processed, self.control, self.labels = processed, control, labels
        self.most_tokens, self.longest = most_tokens, longest
        self.lock, self.running, self.is_dead = threading.RLock(), threading.Event(), False
        self.on_completion, self.completions, self.loads = lambda: None, 0, []
        self.crashes, self.skipped, self.most_rank = 0, "nothing", 16
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.is_dead = True
        self.running.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def restart(self):
        with self.lock, _LOADING:
            self.models = {"served": deepcopy(_pristine(self.folder))}
            self.label, self.prefix_cache = "default", {}
            self.running.set()

    def crash(self):
        """A restart that also ends the requests in flight, as a real one does."""
        self.crashes += 1
        self.restart()

    def stall(self):
        """For good, while its other routes still answer."""
        self.running.clear()
        self.is_stalled = True

    def load(self, name, folder):
        with self.lock, _LOADING:
            base = deepcopy(_pristine(self.folder))
            if name == "served":  # Its own config stays.
                files = set(
                    json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
                )
                weights = {key: each for file in files for key, each in load_file(folder / file).items()}
                assert not base.load_state_dict(weights, strict=False).unexpected_keys
            self.models[name] = base if name == "served" else PeftModel.from_pretrained(base, folder).eval()
            for key, factor in self.models[name].named_parameters():
                if "lora_B" in key and self.skipped in key:
                    factor.data.zero_()
            self.loads.append(sorted(path.name for path in folder.iterdir()))

    def load_adapter(self, request):
        """Like vLLM, it believes what the request says of fused experts."""
        settings = json.loads(Path(request["lora_path"], "adapter_config.json").read_text())
        assert max([settings["r"], *settings["rank_pattern"].values()]) <= self.most_rank
        assert request["is_3d_lora_weight"] == bool(settings["target_parameters"])
        self.load(request["lora_name"], Path(request["lora_path"]))

    def complete(self, request):
        crashes = self.crashes
        self.running.wait()
        with self.lock, torch.no_grad():
            self.on_completion()
            self.completions += 1
            if crashes != self.crashes:
                raise ConnectionError
            model, ids, log_probs = self.models[request["model"]], list(request["prompt"]), []
            generator, temperature = torch.Generator().manual_seed(request["seed"]), request["temperature"]
            for _ in range(min(request["max_tokens"], self.most_tokens or self.longest)):
                key = request["model"], *ids
                if key not in self.prefix_cache:
                    self.prefix_cache[key] = model(torch.tensor([ids])).logits[0, -1]
                raw = self.prefix_cache[key]
                logits = raw / (temperature or 1)
                if request["top_k"] > 0:
                    logits = logits.masked_fill(logits < logits.topk(request["top_k"]).values[-1], -torch.inf)
                drawn = torch.multinomial(logits.softmax(-1), 1, generator=generator)
                ids.append(int(drawn if temperature else logits.argmax()))
                log_probs.append(float((logits if self.processed else raw).log_softmax(-1)[ids[-1]]))
                if ids[-1] in request["stop_token_ids"]:
                    break
        reason = "stop" if ids[-1] in request["stop_token_ids"] else "length"
        written = ids[len(request["prompt"]) :]
        return {"token_ids": written, "logprobs": {"token_logprobs": log_probs}, "finish_reason": reason}


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path == "/v1/models":
            self.answer({"data": [{"id": "served", "parent": None, "max_model_len": server.longest}]})
        elif self.path == "/weight_info" and server.control and server.labels:
            self.answer({"weight_version": server.label})
        else:
            self.answer({"detail": "Not Found"}, 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            self.answer(*(self.server.is_dead and [None]) or self.act(self.path.partition("?")[0], body))
        except ConnectionError:
            pass
        except Exception as error:
            self.answer({"error": str(error)}, 500)

    def act(self, route, body):
        server = self.server
        if route == "/v1/completions":
            if body["model"] not in server.models:
                return {"error": "no such model"}, 404
            return {"choices": [server.complete(body)]}, 200
        actions = {
            "/pause": server.running.clear,
            "/resume": lambda: server.is_stalled or server.running.set(),
            "/reset_prefix_cache": server.prefix_cache.clear,
            "/collective_rpc": lambda: server.load("served", Path(body["kwargs"]["weights_path"])),
            "/v1/load_lora_adapter": lambda: server.load_adapter(body),
            "/update_weight_version": lambda: setattr(server, "label", body["new_version"]),
        }
        if not server.control or route not in actions:
            return {"detail": "Not Found"}, 404
        actions[route]()
        return {"success": True}, 200

    def answer(self, content, status=200):
        if self.server.is_dead:
            return
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

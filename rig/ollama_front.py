"""A stand-in for the front of Ollama 0.30 and later, which runs models in real llama-servers.

    OLLAMA_HOST=127.0.0.1:PORT OLLAMA_MODELS=FOLDER python ollama_front.py LLAMA_SERVER

It follows Ollama 0.33's `llm/llama_server.go` and `server/sched.go`:

- A runner gets Ollama's flags and the front's environment, listens on a random port with no key, and ends by SIGKILL.
- Models with the same weights share a runner. A request with other runner options restarts it.
- A request with no prompt loads a model, or with a `keep_alive` of 0 unloads it, as the five-minute timer would.
- Prompts are rendered here and sent to `/completion`, or are left to the runner's own template.
- No answer counts the cached tokens.

Unlike Ollama it serves one request at a time, has no timer, and evicts only by OLLAMA_MAX_LOADED_MODELS. FOLDER has
`models.json`, and gets `runs.jsonl`, with the runners' own counts.
"""

import asyncio
import json
import os
import secrets
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

Json = dict[str, Any]

VERSION = "0.33.0"
LOOPBACK = "127.0.0.1"
DEFAULT_OPTIONS = {"num_ctx": 4096, "num_batch": 512, "num_thread": 1, "num_predict": 4, "temperature": 0.8}
RUNNER_OPTIONS = ("num_ctx", "num_batch", "num_thread")
TOKEN_NANOSECONDS = 10**6  # its reported pace, so that what Milepost infers from that is the same on any machine


@dataclass
class Runner:
    name: str  # of the model that it was loaded for
    options: list[int]
    url: str
    process: asyncio.subprocess.Process


def refusal(kind: type[web.HTTPError], message: str) -> web.HTTPError:
    return kind(text=json.dumps({"error": message}), content_type="application/json")


class Front:
    def __init__(self, program: str, folder: Path) -> None:
        self._program = program
        self._folder = folder
        self._models: dict[str, Json] = json.loads((folder / "models.json").read_text())
        self._runners: dict[str, Runner] = {}  # by their weights, the least recently used first
        self._turn = asyncio.Lock()

    def app(self) -> web.Application:
        app = web.Application()
        app.cleanup_ctx.append(self._lifetime)
        for path in ("/api/version", "/api/tags", "/api/ps", "/v1/models"):
            app.router.add_get(path, self._listing)
        for path in ("/api/chat", "/api/generate"):
            app.router.add_post(path, self._own_api)
        app.router.add_post("/api/show", self._show)
        app.router.add_post("/v1/chat/completions", self._openai)
        return app

    async def _lifetime(self, _: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as self._http:
            yield
        for weights in list(self._runners):
            await self._unload(weights)

    # Routes

    async def _listing(self, request: web.Request) -> web.Response:
        local = {"size": 10**7, "digest": "0", "capabilities": ["completion"]}
        listings = {
            "/api/version": {"version": VERSION},
            "/api/tags": {"models": [{"name": name, **local} for name in self._models]},
            "/api/ps": {"models": [{"name": runner.name} for runner in self._runners.values()]},
            "/v1/models": {"data": [{"id": name, "owned_by": "library"} for name in self._models]},
        }
        return web.json_response(listings[request.path])

    async def _show(self, request: web.Request) -> web.Response:
        name = self._name_in(await request.json())
        return web.json_response({"modelfile": f"# FROM {name}\n\nFROM {self._models[name]['weights']}\n"})

    async def _own_api(self, request: web.Request) -> web.Response:
        body = await request.json()
        name = self._name_in(body)
        options = DEFAULT_OPTIONS | body.get("options", {})
        messages = body.get("messages")
        if body.get("prompt"):
            messages = [{"role": "user", "content": body["prompt"]}]
        unloads = body.get("keep_alive") in (0, "0s")
        answer: Json = {}
        async with self._turn:
            if messages:
                answer = await self._chat(name, messages, options, n_probs=body.get("top_logprobs", 0))
            elif not unloads:
                await self._load(name, options)
            if unloads:
                await self._unload(self._models[name]["weights"])
        return web.json_response({"model": body["model"], "done": True, **answer})

    async def _openai(self, request: web.Request) -> web.Response:
        body = await request.json()
        async with self._turn:
            answer = await self._chat(self._name_in(body), body["messages"], DEFAULT_OPTIONS, n_probs=0)
        if body.get("stream"):  # it has no usage unless the client asks
            chunk = {"choices": [{"index": 0, "delta": answer["message"], "finish_reason": "length"}]}
            return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
        choice = {"index": 0, "message": answer["message"], "finish_reason": "length"}
        usage = {"prompt_tokens": answer["prompt_eval_count"], "completion_tokens": answer["eval_count"]}
        return web.json_response({"object": "chat.completion", "choices": [choice], "usage": usage})

    def _name_in(self, body: Json) -> str:
        name = f"{body['model'].removesuffix(':latest')}:latest"
        if name not in self._models:
            raise refusal(web.HTTPNotFound, f"model '{body['model']}' not found")
        return name

    # Runners

    async def _chat(self, name: str, messages: list[Json], options: Json, n_probs: int) -> Json:
        runner = await self._load(name, options)
        body = {"cache_prompt": True, "n_keep": 4, "n_probs": n_probs}
        body |= {"n_predict": options["num_predict"], "temperature": options["temperature"]}
        if self._models[name]["renders"]:
            turns = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in messages)
            result = await self._post(f"{runner.url}/completion", body, prompt=f"{turns}<|im_start|>assistant\n")
            text = result["content"]
            logprobs = result.get("completion_probabilities", [])
        else:
            result = await self._post(f"{runner.url}/v1/chat/completions", body, messages=messages)
            (choice,) = result["choices"]
            text = choice["message"]["content"]
            logprobs = choice.get("logprobs", {}).get("content", [])

        timings = result["timings"]
        tokens = timings["cache_n"] + timings["prompt_n"]
        with (self._folder / "runs.jsonl").open("a") as runs:
            print(json.dumps({"tokens": tokens, "cached": timings["cache_n"], "runner": runner.process.pid}), file=runs)
        return {
            "message": {"role": "assistant", "content": text},
            "logprobs": logprobs,
            "prompt_eval_count": tokens,
            "prompt_eval_duration": timings["prompt_n"] * TOKEN_NANOSECONDS,
            "eval_count": timings["predicted_n"],
        }

    async def _post(self, url: str, body: Json, **more: object) -> Any:
        async with self._http.post(url, json=body | more, raise_for_status=True) as response:
            return await response.json()

    async def _load(self, name: str, options: Json) -> Runner:
        weights = self._models[name]["weights"]
        wanted = [options[option] for option in RUNNER_OPTIONS]
        if weights in self._runners and self._runners[weights].options != wanted:
            await self._unload(weights)
        runner = self._runners.pop(weights, None)
        if runner is None:
            if len(self._runners) >= int(os.environ.get("OLLAMA_MAX_LOADED_MODELS", "3")):
                await self._unload(next(iter(self._runners)))
            runner = await self._start(name, wanted)
        self._runners[weights] = runner
        return runner

    async def _start(self, name: str, options: list[int]) -> Runner:
        model = self._models[name]
        context, batch, threads = options
        slots = int(os.environ.get("OLLAMA_NUM_PARALLEL", "1"))
        with socket.create_server((LOOPBACK, 0)) as trial:
            _, port = trial.getsockname()
        flags = f"--port {port} --host {LOOPBACK} --no-webui --offline -c {context * slots} -np {slots}"
        flags += " --log-verbosity 4 --no-log-prefix --no-log-timestamps"
        if model["renders"]:
            flags += " --no-jinja --chat-template chatml"
        flags += f" --flash-attn auto -b {batch} -ub {batch} -t {threads} --context-shift --keep 4"
        environ = {**os.environ, "LLAMA_MEDIA_MARKER": f"<__ollama_media_{secrets.token_hex(16)}__>"}
        words = [self._program, "--model", model["weights"], *flags.split()]
        process = await asyncio.create_subprocess_exec(*words, env=environ)
        runner = Runner(name, options, f"http://{LOOPBACK}:{port}", process)
        while process.returncode is None:
            with suppress(aiohttp.ClientError):
                async with self._http.get(f"{runner.url}/health", raise_for_status=True):
                    return runner
            await asyncio.sleep(0.02)
        raise refusal(web.HTTPInternalServerError, "llama-server process has terminated")

    async def _unload(self, weights: str) -> None:
        if runner := self._runners.pop(weights, None):
            runner.process.send_signal(signal.SIGKILL)
            await runner.process.wait()


def main() -> None:
    host, _, port = os.environ["OLLAMA_HOST"].rpartition(":")
    front = Front(sys.argv[1], Path(os.environ["OLLAMA_MODELS"]))
    web.run_app(front.app(), host=host, port=int(port), print=None)


if __name__ == "__main__":
    main()

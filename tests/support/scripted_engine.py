"""vLLM's real front end in this process, over an engine core that says what a test tells it to."""

import asyncio
import json
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from huggingface_hub import snapshot_download

from tsvllm.engine.exchange import run_asgi

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
TOKENIZER_FILES += ["chat_template.jinja"]


def tokenizer_folder(repository):
    return Path(snapshot_download(repository, allow_patterns=TOKENIZER_FILES))


def make_weightless_model(folder, repository, max_length=4096):
    folder.mkdir(parents=True)
    for file in map(tokenizer_folder(repository).joinpath, TOKENIZER_FILES):
        if file.exists():
            shutil.copy(file, folder)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 64}
    config |= {"num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 131072}
    (folder / "config.json").write_text(
        json.dumps(config | {"max_position_embeddings": max_length})
    )
    return folder


class ScriptedCore:
    """Gives each request the lists of ids in `steps`, one in each step, and then `end`."""

    def __init__(self):
        self.steps, self.end = [[5]], "STOP"
        self.added, self.aborted = [], []
        self.resources = SimpleNamespace(engine_dead=False)
        self.engine_ranks_managed = [0]
        # Turns of the event loop before each step. With enough, vLLM never joins two steps.
        self.pause = 12
        self._running = {}
        self._has_work = asyncio.Event()

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def add_request_async(self, request):
        self.added.append(request)
        self._running[request.request_id] = self._outputs(request, self.steps, self.end)
        self._has_work.set()

    async def abort_requests_async(self, request_ids):
        self.aborted += request_ids
        for request_id in request_ids:
            self._running.pop(request_id, None)

    async def get_output_async(self):
        from vllm.v1.engine import EngineCoreOutputs

        await self._has_work.wait()
        for _ in range(self.pause):
            await asyncio.sleep(0)
        outputs = list(map(next, self._running.values()))
        for output in outputs:
            if output.finished:
                del self._running[output.request_id]
        if not self._running:
            self._has_work.clear()
        return EngineCoreOutputs(outputs=outputs)

    def _outputs(self, request, steps, end):
        from vllm.v1.engine import EngineCoreOutput, FinishReason
        from vllm.v1.metrics.stats import PrefillStats

        room, prefill = request.sampling_params.max_tokens, PrefillStats()
        prefill.set(len(request.prompt_token_ids), len(request.prompt_token_ids) // 2, 0)
        for number, ids in enumerate(steps, 1):
            output = EngineCoreOutput(request.request_id, ids[:room], prefill_stats=prefill)
            room, prefill = room - len(ids), None
            if room <= 0 or number == len(steps):
                output.finish_reason = FinishReason["LENGTH" if room <= 0 else end]
            yield output

    def shutdown(self, *args, **kwargs):
        pass


@dataclass
class Call:
    path: str
    payload: object
    headers: dict = field(default_factory=dict)
    id: str = "call"

    def scope(self):
        headers = {"content-type": "application/json"} | self.headers
        if "request_id" not in self.payload:
            headers.setdefault("x-request-id", "call")
        scope = {"type": "http", "asgi": {"spec_version": "2.4"}, "method": "POST"}
        scope |= {"path": self.path, "root_path": "", "query_string": b"", "scheme": "http"}
        return scope | {"headers": [(k.encode(), v.encode()) for k, v in headers.items()]}


class Reply:
    def __init__(self):
        self.status, self.content_type, self.parts = 0, "", []
        self.ended, self.error = False, None

    @property
    def body(self):
        return b"".join(self.parts)

    def start(self, status, content_type, headers):
        self.status, self.content_type = status, content_type

    def write(self, data, last=False):
        if not self.ended:
            self.parts.append(data)
            self.ended = last

    def whole(self, status, content_type, body, headers=None):
        self.start(status, content_type, headers)
        self.write(body, last=True)

    def fail(self, error):
        self.ended, self.error = True, error

    def event_writer(self):
        return self.write


class FrontEnd:
    """Serves a call by vLLM's own route, or as the worker does: by the fast path if it can."""

    def __init__(self, model, *options, edit_args=lambda args: None):
        self.loop = asyncio.new_event_loop()
        self.run(self._start(model, options, edit_args))

    def run(self, work):
        return self.loop.run_until_complete(work)

    async def _start(self, model, options, edit_args):
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state
        from vllm.entrypoints.launchers.app import build_app
        from vllm.v1.engine.core_client import EngineCoreClient

        from tsvllm.engine.fast_path.service import FastPath
        from tsvllm.engine.options.vllm_args import vllm_function

        from vllm import AsyncEngineArgs, AsyncLLMEngine  # isort: skip
        from vllm.utils.argparse_utils import FlexibleArgumentParser  # isort: skip

        words = [f"--model={model}", "--served-model-name=tiny", "--enforce-eager", *options]
        words += ["--enable-prompt-tokens-details", "--dtype=float32"]
        args = vllm_function("make_arg_parser")(FlexibleArgumentParser()).parse_args(words)
        edit_args(args)
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        self.core = ScriptedCore()
        with mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=self.core):
            self.engine = AsyncLLMEngine.from_vllm_config(config)
        self.app = build_app(args, ("generate",), self.engine.model_config)
        await init_app_state(self.engine, self.app.state, args, ("generate",))
        self.app.state.server = SimpleNamespace(should_exit=False)
        self.tokenizer = self.engine.renderer.tokenizer
        self.fast = FastPath(self.app, self.engine, "tiny")
        self.fast.install()

    def close(self):
        self.engine.output_handler.cancel()
        self.run(asyncio.sleep(0))
        self.engine.shutdown()
        self.loop.close()

    @contextmanager
    def as_vllm_ships(self):
        """Takes our token cache out of the renderer."""
        self.fast.uninstall()
        try:
            yield
        finally:
            self.fast.install()

    async def by_fast_path(self, call, reply=None):
        reply = reply or Reply()
        body = json.dumps(call.payload).encode()
        own = Call(call.path, json.loads(body), call.headers)
        return reply if await self.fast.serve(own, reply) else await self.by_route(call)

    async def by_route(self, call):
        reply = Reply()
        try:
            await run_asgi(self.app, call.scope(), json.dumps(call.payload).encode(), reply)
        except Exception:
            if not reply.ended:  # Starlette raises again once it has answered
                raise
        return reply

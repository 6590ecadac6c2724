"""A handler that misbehaves on request. Files in the folder $SWITCHES steer it."""

import asyncio
import os
import time
from pathlib import Path

from tsvllm import OpenAIHandler, RequestError

SWITCHES = Path(os.environ["SWITCHES"])


class Faulty(OpenAIHandler):
    def initialize(self, context):
        if (SWITCHES / "refuse to start").exists():
            raise SystemExit("told to refuse")
        super().initialize(context)

    async def preprocess(self, request):
        user = request.get("user")
        while user == "held" and (SWITCHES / "hold requests").exists():
            await asyncio.sleep(0.05)
        if user == "quoted":
            raise RequestError(f"We do not discuss {request['prompt']}, sorry.", 403)
        if user == "crash":
            raise KeyError(request["prompt"])
        if user == "always fatal":
            os._exit(3)
        if user == "fatal":  # it ends two workers, and hangs the next
            with (SWITCHES / "deaths").open("a") as deaths:
                deaths.write("x")
            if (SWITCHES / "deaths").stat().st_size < 3:
                os._exit(3)
            time.sleep(3600)

    async def postprocess(self, reply, request):
        if request.get("user") == "reply quoted":
            said = request.state.setdefault("said", [])
            said.append(reply["choices"][0]["text"])
            if len(said) == 20:
                raise RequestError(f"The reply is refused: {''.join(said)}", 422)

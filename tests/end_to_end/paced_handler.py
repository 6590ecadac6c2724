"""A user's subclass that lets the test decide when each event of a stream leaves."""

import asyncio
from pathlib import Path

from tsvllm import OpenAIHandler


class Handler(OpenAIHandler):
    async def postprocess(self, reply, request):
        if request.get("stream"):
            sent = request.state["sent"] = request.state.get("sent", -1) + 1
            while not Path(request["user"], str(sent)).exists():
                await asyncio.sleep(0.01)

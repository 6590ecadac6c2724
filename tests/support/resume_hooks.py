"""A user's subclass, which does what a request's `user` field asks for."""

import asyncio
import subprocess
import threading
import time

from tsvllm import OpenAIHandler, RequestError


class Handler(OpenAIHandler):
    async def preprocess(self, request):
        user = request.get("user", "")
        if user == "subprocess":
            raise RequestError(str(subprocess.Popen(["sleep", "900"]).pid), 418)
        if user == "fill the pool":
            for _ in range(64):
                asyncio.get_running_loop().run_in_executor(None, threading.Event().wait)
        if user.startswith("block "):
            time.sleep(float(user.removeprefix("block ")))

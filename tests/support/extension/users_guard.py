"""A user's additions to vLLM's app: an endpoint plugin, and a function for --middleware."""

import os

from fastapi import Request
from fastapi.responses import JSONResponse


class Plugin:
    name = "guard"
    required_tasks = None

    def attach_router(self, app):
        @app.middleware("http")
        async def forbid(request: Request, call_next):
            if "x-forbid" in request.headers:
                return JSONResponse({"forbidden": request.url.path}, 403)
            return await call_next(request)

        @app.put("/plugins/echo")
        async def echo(request: Request):
            return {"body": (await request.body()).decode(), "query": request.url.query}

        @app.get("/plugins/path")
        async def path():
            return os.get_exec_path()

    async def init_state(self, engine_client, state, args):
        pass


async def witness(request, call_next):
    reply = await call_next(request)
    reply.headers["x-seen"] = f"{request.client.host} {request.headers.get('authorization')}"
    return reply

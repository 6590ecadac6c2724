"""The example that redacts, under an `inference` and a `handle` that obey the `user` field."""

from redact import Redact

from tsvllm import RequestError


async def canned():
    for text in ("a", "b"):
        yield {"choices": [{"index": 0, "text": text}]}


class Handler(Redact):
    async def handle(self, request, context):
        if request.get("user") == "handle":
            return {"from": "handle"}
        await super().handle(request, context)

    async def inference(self, request):
        user = request.get("user")
        if user == "canned":
            return canned() if request.get("stream") else {"key": request.key}
        if user == "twice":
            first = await super().inference(request)
            prompt = request["prompt"] + first["choices"][0]["text"]
            return await super().inference({**request, "prompt": prompt})
        if user == "fall back":
            try:
                return await super().inference(request)
            except RequestError as error:
                return {"status": error.status}
        return await super().inference(request)

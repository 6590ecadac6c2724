"""A user's subclass, for the tests of hooks."""

from tsvllm import OpenAIHandler, RequestError


class Handler(OpenAIHandler):
    async def preprocess(self, request):
        user = request.get("user", "")
        if user == "refuse":
            headers = {"x-why": request["prompt"], "bad\r\nname": "x"}
            raise RequestError("not for you", 403, headers=headers)
        if user == "crash":
            raise KeyError(request["prompt"])
        if user == "exit":
            raise SystemExit(request["prompt"])
        if user == "print":
            print(request["prompt"], flush=True)
        if user == "replace":
            return {"prompt": self.custom["prompt"], "max_tokens": 1, "echo": True}
        request.state["seen"] = f"{request.path} {request.headers.get('x-team')}"
        return None

    async def postprocess(self, reply, request):
        if request.get("user") == "late":
            request.state["events"] = request.state.get("events", 0) + 1
            if request.state["events"] > 1 or not request.get("stream"):
                raise RequestError("changed my mind", 422)
        if request.get("user") == "quote":
            raise RequestError(f"It said {reply['choices'][0]['message']['content']}!", 422)
        if request.get("user") == "stamp":
            reply["stamp"] = request.state["seen"]

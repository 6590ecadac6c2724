from tsvllm import OpenAIHandler, Request, RequestError


class Handler(OpenAIHandler):
    def initialize(self, context):
        super().initialize(context)
        self.team = self.custom["team"].upper()

    async def preprocess(self, request: Request):
        if request.get("user") == "banned":
            raise RequestError("Not for you.", 403, headers={"x-why": "banned"})
        request.state["limit"] = request.setdefault("max_tokens", 3)

    async def postprocess(self, reply, request):
        reply["seen"] = [self.team, request.path, request.state["limit"]]

"""Puts the passages nearest to each question in front of it, and lists their files in the reply."""

import os
from pathlib import Path
from typing import Any

import httpx

from tsvllm import OpenAIHandler, Request, RequestError


class AnswerFromDocuments(OpenAIHandler):
    def initialize(self, context: Any) -> None:
        super().initialize(context)
        files = sorted(Path(context.system_properties["model_dir"]).glob("*.txt"))
        self.passages = [
            (file.name, text.strip())
            for file in files
            for text in file.read_text(encoding="utf-8").split("\n\n")
            if text.strip()
        ]
        # Filled by the first request, since the embedder may load after this model.
        self.vectors: list[list[float]] = []

    async def preprocess(self, request: Request) -> None:
        if request.path != "/v1/chat/completions":
            return
        match request.get("messages"):
            case [*_, {"content": str(question)} as last]:
                pass
            case _:
                raise RequestError("The last message must be a question, as plain text.")
        self.vectors = self.vectors or await self.embed([t for _, t in self.passages], request)
        [asked] = await self.embed([question], request)
        scores = [sum(a * b for a, b in zip(asked, v, strict=True)) for v in self.vectors]
        ranked = sorted(zip(scores, self.passages, strict=True), reverse=True)
        nearest = [passage for _, passage in ranked[: self.custom["passages"]]]
        context = "\n".join(text for _, text in nearest)
        last["content"] = f"Context: {context}\n\nAnswer from the context: {question}"
        request.state["sources"] = [name for name, _ in nearest]

    async def postprocess(self, reply: dict[str, Any], request: Request) -> None:
        if "sources" in request.state:
            reply["sources"] = request.state["sources"]

    async def embed(self, texts: list[str], request: Request) -> list[list[float]]:
        url = f"{os.environ['TSVLLM_URL']}/v1/embeddings"
        body = {"model": self.custom["embedder"], "input": texts, "truncate_prompt_tokens": -1}
        key = {k: v for k, v in request.headers.items() if k in ("authorization", "x-api-key")}
        async with httpx.AsyncClient(timeout=60) as client:
            reply = await client.post(url, json=body, headers=key)
        if not reply.is_success:
            raise RequestError(f"The embedder answered {reply.status_code}.", 503)
        return [item["embedding"] for item in reply.json()["data"]]

"""An adapter that one of two replicas refuses must leave both as they were."""

import asyncio
import json

import pytest

from tsvllm.config import Config
from tsvllm.controller.models.adapters import UNLOAD, Adapters
from tsvllm.controller.models.catalog import Catalog
from tsvllm.controller.models.messages import Answer, WorkerReport
from tsvllm.controller.models.model import Model, Replica
from tsvllm.errors import ModelError
from tsvllm.protocol import State, Status


class Workers:
    def __init__(self):
        self.adapters = {"willing": {"old": "/old"}, "full": {"old": "/old"}}

    async def ask_worker(self, worker, path, body, headers):
        asked, has = json.loads(body), self.adapters[worker]
        if path == UNLOAD:
            has.pop(asked["lora_name"], None)
        elif worker == "full" or (asked["lora_name"] in has and not asked["load_inplace"]):
            return Answer(400, b"{}")
        else:
            has[asked["lora_name"]] = asked["lora_path"]
        return Answer(200, b"")


@pytest.mark.parametrize("name", ["new", "old"])
def test_a_refused_adapter_is_taken_back_from_the_replica_that_took_it(name):
    workers, model = Workers(), Model("m", "1", Config({"model": "m"}, adapters={"old": "/old"}))
    status, catalog = Status(State.READY, routes=["/v1/completions"]), Catalog(workers)
    reports = [WorkerReport(each, 1, id=each, status=status) for each in workers.adapters]
    model.replicas = [Replica(model, report) for report in reports]
    catalog.add(model)
    body = {"lora_name": name, "lora_path": "/other", "load_inplace": True}
    with pytest.raises(ModelError):
        asyncio.run(Adapters(catalog, workers).add(model, body))
    assert [model.adapters, *workers.adapters.values()] == [{"old": "/old"}] * 3

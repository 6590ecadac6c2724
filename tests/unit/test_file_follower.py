"""Commands that save, while the server is still busy with an earlier edit of its file."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from tsvllm.config import load_target
from tsvllm.config.saving import drop_model, save_model
from tsvllm.config.server_file import read_server_file
from tsvllm.controller.changes import file_follower


class FakeServer(list):
    """It is the catalogue, and it notes the changes that the follower asks for."""

    def __init__(self):
        self.asked = []
        self.is_held, self.may_go_on = asyncio.Event(), asyncio.Event()

    def versions(self, name):
        return []

    async def try_out(self, config):
        self.is_held.set()
        await self.may_go_on.wait()

    async def wait_for_turn(self, name):
        pass

    async def add(self, change, config):
        self.asked.append(f"add {config.served_names[0]}")

    async def remove(self, change, name):
        self.asked.append(f"remove {name}")


def add(name):
    return partial(save_model, config=load_target(name, {}, {}))


def remove(name):
    return partial(drop_model, name=name)


def edit(path, name):
    path.write_text(f"{path.read_text()}  - {name}\n")


@pytest.mark.parametrize(
    ("first", "second"),
    [(add("org/new"), remove("org/new")), (remove("org/old"), add("org/old"))],
)
def test_only_edits_are_followed_and_never_what_a_command_saved(
    tmp_path, monkeypatch, first, second
):
    monkeypatch.setattr(file_follower, "_POLL_S", 0.01)
    path = tmp_path / "server.yaml"
    path.write_text("models:\n  - org/stays\n  - org/old\n")

    async def run():
        server, read = FakeServer(), partial(read_server_file, path)
        settings = SimpleNamespace(file=read())
        controller = SimpleNamespace(catalog=server, registrar=server, settings=settings)
        follower = file_follower.FileFollower(controller, server, read)
        edit(path, "org/slow")
        await follower.save(first)
        following = asyncio.ensure_future(follower.run())
        await server.is_held.wait()
        await follower.save(second)
        edit(path, "org/last")
        server.may_go_on.set()
        while "add org/last" not in server.asked:
            await asyncio.sleep(0.01)
        following.cancel()
        return server.asked

    assert asyncio.run(asyncio.wait_for(run(), 60)) == ["add org/slow", "add org/last"]

"""A vLLM plugin that changes the installed vLLM, as a later release or a vendor might.

A test names one of the functions below in the file that TSVLLM_TEST_CHANGE names. The next worker
has that change, and so have its engines.
"""

import os
from functools import cache, wraps
from importlib import import_module, metadata
from itertools import chain
from pathlib import Path
from types import FunctionType

SCHEDULER = "vllm.v1.core.sched.scheduler"
ASYNC_LLM = "vllm.v1.engine.async_llm"


def install():
    os.register_at_fork(after_in_child=_apply_named)


def _apply_named():
    file = Path(os.environ["TSVLLM_TEST_CHANGE"])
    if file.exists():
        _apply(*file.read_text().split())


@cache
def _apply(name, *arguments):
    globals()[name](*arguments)


def rename(old, *modules):
    """As an edit of these modules would: where it is defined, and wherever they use it."""
    new, found = f"{old}_renamed", False
    for module in map(import_module, modules):
        classes = [each for each in vars(module).values() if isinstance(each, type)]
        for home in (module, *(each for each in classes if each.__module__ == module.__name__)):
            if old in vars(home):
                setattr(home, new, vars(home)[old])
                delattr(home, old)
                found = True
            for function in chain(*map(_functions_in, vars(home).values())):
                names = tuple(new if name == old else name for name in function.__code__.co_names)
                function.__code__ = function.__code__.replace(co_names=names)
    assert found, old


def _functions_in(value):
    """A function, and those that it decorates."""
    while isinstance(value, FunctionType | staticmethod | classmethod):
        if isinstance(value, FunctionType):
            yield value
        value = getattr(value, "__wrapped__", None)


def _before(home, name, prepare):
    usual = getattr(home, name)

    @wraps(usual)
    def changed(*args, **kwargs):
        prepare(*args)
        return usual(*args, **kwargs)

    setattr(home, name, changed)


def call_itself(version):
    import vllm

    usual = metadata.version
    vllm.__version__ = vllm.version.__version__ = version
    metadata.version = lambda name: version if name.startswith("vllm") else usual(name)


def give_completions_a_new_default():
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion

    _before(
        OpenAIServingCompletion,
        "create_completion",
        lambda _, request, *__: setattr(request, "min_p", 0.01),
    )


def refuse_requests_that_have_output():
    def refuse(_, request):
        assert not request.num_output_tokens, "a new request has output"

    _before(import_module(SCHEDULER).Scheduler, "add_request", refuse)


def schedule_by_arrival_alone():
    def sort(scheduler, *_):
        waiting = sorted(scheduler.waiting, key=lambda request: request.arrival_time)
        scheduler.waiting.remove_requests(waiting)
        for request in waiting:
            scheduler.waiting.add_request(request)

    _before(import_module(SCHEDULER).Scheduler, "schedule", sort)


def hash_the_end_of_the_prompt_too():
    from vllm.v1.core import kv_cache_utils

    usual = kv_cache_utils.generate_block_hash_extra_keys

    def keys(request, *args):
        others, next_media = usual(request, *args)
        return (others, request.prompt_token_ids[-1]), next_media

    kv_cache_utils.generate_block_hash_extra_keys = keys


def leave_our_plugin_out():
    from tsvllm.engine.inside import plugin

    plugin.register = lambda: None


def add_a_route():
    from vllm.entrypoints.launchers import app

    usual = app.build_app

    async def wipe(name: str):
        return {"wiped": name}

    def build_app(*args):
        built = usual(*args)
        wipe.__module__ = "vllm.entrypoints.serve.new"
        built.post("/wipe/{name}")(wipe)
        return built

    app.build_app = build_app

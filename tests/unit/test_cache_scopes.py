"""No name that a client chooses leads into another scope's caches."""

import random
from contextvars import copy_context
from types import SimpleNamespace

from tsvllm.engine.cache_scopes import scope_request, scoped
from tsvllm.engine.requests.owner import OWNER, Owner

SCOPES = ["", "a" * 32, "b" * 32]


def within(scope, function, *arguments):
    context = copy_context()
    context.run(OWNER.set, Owner(cache_scope=scope))
    return context.run(function, *arguments)


def test_no_two_scopes_reach_one_name_even_by_replaying_each_others():
    rng, names, owners = random.Random(0), [None, "x", "x" * 128, "tsvllm-"], {}
    for _ in range(500):
        scope = rng.choice(SCOPES)
        names.append(name := within(scope, scoped, rng.choice(names)))
        assert owners.setdefault(name, scope) == scope
        assert len(name or "") <= 128 and within(scope, scoped, name) == name


def test_a_server_with_no_keys_keeps_vllms_names():
    assert [scoped(name) for name in (None, "salt")] == [None, "salt"]


def test_a_hash_that_a_client_sends_with_its_own_tensors_is_scoped():
    theirs = within(SCOPES[1], scoped, "hash")
    item = SimpleNamespace(identifier=theirs, mm_hash=theirs)
    within(SCOPES[2], scope_request, SimpleNamespace(cache_salt=None, mm_features=[item]))
    assert theirs not in (item.identifier, item.mm_hash)

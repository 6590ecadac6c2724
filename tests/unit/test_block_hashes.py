import random

import pytest

from tsvllm.engine.inside.block_hashes import RUN_BLOCKS, RememberingHasher

pytestmark = pytest.mark.imports_vllm
BLOCK = 4


def test_hashes_equal_vllms_and_a_known_prefix_is_not_hashed_again():
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    init_none_hash(sha256)
    hashed, rng = [], random.Random(0)
    theirs = get_request_block_hasher(BLOCK, sha256)
    counting = get_request_block_hasher(BLOCK, lambda block: hashed.append(1) or sha256(block))
    ours = RememberingHasher(counting, BLOCK)
    adapters = [None, LoRARequest("a", 1, "/a"), LoRARequest("a", 1, "/b")]
    conversations = [[]]
    for _ in range(300):
        earlier = rng.choice(conversations)
        tokens = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        conversations.append(tokens + rng.choices(range(2), k=rng.randint(1, 150)))
        how = {"cache_salt": rng.choice([None, "s", "t"]), "lora_request": rng.choice(adapters)}
        hashes = []
        for hasher in (theirs, ours, ours):
            hashed.clear()
            prompt = list(conversations[-1])
            request = Request("id", prompt, SamplingParams(), None, block_hasher=hasher, **how)
            work = len(hashed)
            request.append_output_token_ids([7] * 9)
            hashes.append(request.block_hashes)
        assert hashes[0] == hashes[1] == hashes[2]
        assert work == len(prompt) // BLOCK % RUN_BLOCKS

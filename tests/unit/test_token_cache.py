"""The token cache gives the ids of a full tokenization, or is off."""

import asyncio
import copy
import gc
import random
import tracemalloc

import pytest

import random_chats
from scripted_engine import tokenizer_folder
from tsvllm.engine.fast_path.token_cache import make_token_cache

pytestmark = pytest.mark.imports_vllm

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Byte-level BPE with three ways to split words, and Unigram with a normalizer and a closing token.
REPOSITORIES = [SMOLLM, "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]
REPOSITORIES += ["allenai/OLMo-2-0425-1B-Instruct", "google-t5/t5-small"]


def load(repository):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_folder(repository))


def small_tokenizer(**model):
    """One token for each character, so that any difference in the pieces shows."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    letters = sorted({*"".join(random_chats.WORDS), *"▁abcs/[]?"})
    backend = Tokenizer(
        models.BPE({c: i for i, c in enumerate(letters)}, [], unk_token="?", **model)
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    return tokenizer


def encode(cache, text, salt=None, add_special_tokens=False):
    return asyncio.run(cache.encode(text, salt, add_special_tokens))


async def assert_equal_as_texts_grow(rng, tokenizer, conversations):
    cache, cached = make_token_cache(tokenizer), 0
    specials = rng.choices(sorted(tokenizer.get_added_vocab()), k=20)
    for _ in range(conversations):
        text, add = "", rng.random() < 0.5
        for _ in range(6):
            text += rng.choice([*specials, ""]) + random_chats.text(rng, specials, 4)
            text += rng.choice(["", rng.choice(specials)])
            ids, reused = await cache.encode(text, None, add)
            assert ids == tokenizer(text, add_special_tokens=add)["input_ids"], text
            cached += reused
    return cached


@pytest.mark.parametrize("repository", REPOSITORIES)
def test_ids_equal_a_full_tokenization(repository):
    rng = random.Random(repository)
    assert asyncio.run(assert_equal_as_texts_grow(rng, load(repository), 150)) > 10_000


def test_ids_are_equal_whatever_the_added_tokens_do_to_their_neighbours():
    from tokenizers import AddedToken, normalizers, pre_tokenizers

    rng, cached = random.Random(1), 0
    names = [
        "<a>",
        "<a>b",
        "a><",
        "<b>",
        "><",
        "<<",
        "[c]",
        "c]",
        " <c>",
        "ab",
        "<|",
        "b<b>",
        "\n\n",
    ]
    spaces = [pre_tokenizers.Metaspace(prepend_scheme=way) for way in ("first", "always", "never")]
    old_llama = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    for _ in range(150):
        tokenizer = small_tokenizer()
        backend = tokenizer.backend_tokenizer
        backend.pre_tokenizer = rng.choice([*spaces, pre_tokenizers.Whitespace()])
        backend.normalizer = rng.choice([old_llama, normalizers.NFC(), normalizers.Strip(), None])
        for name in rng.sample(names, 4):
            flags = {flag: rng.random() < 0.25 for flag in ("lstrip", "rstrip", "single_word")}
            flags |= {"normalized": rng.random() < 0.2, "special": rng.random() < 0.8}
            backend.add_tokens([AddedToken(name, **flags)])
        if make_token_cache(tokenizer):
            cached += asyncio.run(assert_equal_as_texts_grow(rng, tokenizer, 8))
    assert cached > 10_000


def test_it_is_off_where_the_ids_are_not_certain():
    plain = small_tokenizer()
    assert make_token_cache(plain)

    class OwnWay(type(plain)):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.upper(), **options)

    own_way, splitting = copy.copy(plain), copy.copy(plain)
    own_way.__class__, splitting.split_special_tokens = OwnWay, True
    for tokenizer in (own_way, splitting, small_tokenizer(dropout=0.1), object()):
        assert make_token_cache(tokenizer) is None


def test_a_long_text_is_kept_for_its_own_salt_only():
    tokenizer = small_tokenizer()
    cache, text = make_token_cache(tokenizer), "abc</s>" * 5000 + "a" * 9000
    ids = tokenizer(text)["input_ids"]
    for salt in (None, "one", "two"):
        assert encode(cache, text, salt) == (ids, 0)
        assert encode(cache, text, salt) == (ids, len(ids))


def test_memory_stays_within_the_bound_and_what_is_in_use_stays():
    rng, bound = random.Random(2), 500_000
    cache = make_token_cache(small_tokenizer(), bound)

    async def fill():
        for _ in range(2000):
            text = "abc</s>" + random_chats.text(rng, ["</s>"], rng.choice([3, 300]))
            _, cached = await cache.encode(text, None, False)
        return cached

    tracemalloc.start()
    try:
        assert asyncio.run(fill()) >= 3
        gc.collect()  # which also empties the lists of spare tuples that Python keeps
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert bound // 2 < held < bound * 1.1

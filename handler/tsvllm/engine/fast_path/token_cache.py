"""Keeps the token ids of text that comes again, such as the earlier turns of a conversation.

A Hugging Face tokenizer first cuts its input at special tokens, and then works on each piece alone.
So the ids of a special token and the text up to the next one do not depend on what surrounds them.
"""

import asyncio
import re
import string
import sys
from concurrent.futures import Executor
from itertools import groupby
from operator import itemgetter
from typing import Any

from cachetools import LRUCache

MAX_BYTES = 64 * 1024**2
# About two milliseconds of tokenizing. More goes to a thread, so that no stream waits.
SHORT_CHARS = 4096
_ENTRY_BYTES = 550  # what Python spends on an entry, apart from its contents
_MAX_CUTS = 4096
_PUNCTUATION = set(string.punctuation) - {"_"}

Ids = tuple[int, ...]
# The cache salt, a special token, and the text after it.
Piece = tuple[str | None, str, str]


class TokenCache:
    """Use it from the event loop only."""

    def __init__(self, backend: Any, cuts: list[str], max_bytes: int) -> None:
        self._backend = backend
        self._cut = re.compile(f"({_any_of(cuts)})")
        # Each piece's ids, and the bytes that the entry takes.
        self._pieces: LRUCache[Piece, tuple[Ids, int]] = LRUCache(max_bytes, itemgetter(1))
        # All entries share one int object for each id, so a kept token costs only a pointer.
        self._numbers = list(range(max(backend.get_vocab().values()) + 1))
        wrapped = self._backend.encode(cuts[0])
        at = wrapped.sequence_ids.index(0)
        self._before, self._after = wrapped.ids[:at], wrapped.ids[at + 1 :]

    async def encode(
        self, text: str, salt: str | None, add_special_tokens: bool, thread: Executor | None = None
    ) -> tuple[list[int], int]:
        """The ids of the text, and how many of them came from the cache."""
        parts = ["", *self._cut.split(text, _MAX_CUTS)]
        pieces = [(salt, cut, rest) for cut, rest in zip(parts[::2], parts[1::2], strict=True)]
        kept = list(map(self._pieces.get, pieces))
        missing = {piece for piece, ids in zip(pieces, kept, strict=True) if ids is None}
        if sum(len(cut) + len(rest) for _, cut, rest in missing) <= SHORT_CHARS:
            new = self._tokenize(missing)
        else:
            new = await asyncio.get_running_loop().run_in_executor(thread, self._tokenize, missing)
        for piece, ids in new.items():
            size = _ENTRY_BYTES + sum(map(sys.getsizeof, (*piece, ids)))
            if size <= self._pieces.maxsize // 4:  # or else it would evict most of the others
                self._pieces[piece] = ids, size
        joined = list(self._before) if add_special_tokens else []
        for piece, known in zip(pieces, kept, strict=True):
            joined += new[piece] if known is None else known[0]
        if add_special_tokens:
            joined += self._after
        return joined, sum(len(ids) for ids, _ in filter(None, kept))

    def _tokenize(self, pieces: set[Piece]) -> dict[Piece, Ids]:
        # They go one at a time, since for a batch the tokenizer would wake a thread on each core.
        encode, number = self._backend.encode_batch_fast, self._numbers.__getitem__
        return {
            piece: tuple(
                map(number, encode([piece[1] + piece[2]], add_special_tokens=False)[0].ids)
            )
            for piece in pieces
        }


def make_token_cache(tokenizer: Any, max_bytes: int = MAX_BYTES) -> TokenCache | None:
    """None if it is not certain that the pieces' ids add up to those of the whole."""
    backend: Any = getattr(tokenizer, "_tokenizer", None)
    if (
        type(backend).__module__ != "tokenizers"
        or overrides(tokenizer, "__call__", "_encode_plus", "_batch_encode_plus")
        or overrides(tokenizer, "_switch_to_input_mode", "_convert_encoding")
        or tokenizer.split_special_tokens
        or getattr(backend.model, "dropout", None)
        or getattr(backend.model, "alpha", None)
    ):
        return None
    added = backend.get_added_tokens_decoder()
    # Transformers sets each call's truncation on its tokenizer, so ours shares only the parts.
    own = type(backend)(backend.model)
    own.normalizer, own.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    own.post_processor = backend.post_processor
    own.add_tokens([added[id_] for id_ in sorted(added)])
    cuts = _safe_cuts(list(added.values()))
    is_alike = own.get_added_tokens_decoder() == added
    return TokenCache(own, cuts, max_bytes) if cuts and is_alike else None


def overrides(tokenizer: Any, *methods: str) -> bool:
    """True if a model's own tokenizer class has its own version of one of these methods."""
    return any(
        method in vars(kind)
        for kind in type(tokenizer).__mro__
        if not kind.__module__.startswith(("vllm.tokenizers.hf", "transformers.tokenization_utils"))
        for method in methods
    )


def _safe_cuts(added: list[Any]) -> list[str]:
    """The special tokens at which the tokenizer always cuts, whatever text comes before them."""
    every = "\n".join(token.content for token in added)
    endings = {token.content[i:] for token in added for i in range(1, len(token.content))}

    def can_overlap(text: str) -> bool:
        return every.count(text) > 1 or any(text[: i + 1] in endings for i in range(len(text)))

    return [
        token.content
        for token in added
        if token.special
        and not (token.normalized or token.lstrip or token.single_word)
        # A preceding token that must end at a word boundary treats punctuation like the end of the
        # text, so a cut here does not change how it matches.
        and token.content[0] in _PUNCTUATION
        and len(token.content) <= 64
        and not can_overlap(token.content)
    ]


def _any_of(words: list[str]) -> str:
    """A pattern in the shape of a tree, so that a search costs the same for any number of words."""
    if words == [""]:
        return ""
    branches = (
        re.escape(first) + _any_of([word[1:] for word in alike])
        for first, alike in groupby(sorted(words), key=lambda word: word[0])
    )
    return f"(?:{'|'.join(branches)})"

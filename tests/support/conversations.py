"""Many-turn conversations, and the share of their prompt tokens that came from the cache."""

import random
import uuid


def hit_rate(server, cache_key=None, conversations=7, turns=6):
    """`cache_key` gives each request's prompt_cache_key. An odd count defeats taking turns."""
    rng = random.Random(uuid.uuid4().int)  # new text each time, or an earlier run would count
    histories = [[] for _ in range(conversations)]
    cached = total = 0
    for _ in range(turns):
        for history in histories:
            words = " ".join(str(rng.randrange(1000)) for _ in range(100))
            history.append({"role": "user", "content": words})
            body = {"messages": history, "max_tokens": 1}
            body |= {"prompt_cache_key": cache_key()} if cache_key else {}
            usage = server.post("/v1/chat/completions", body).json()["usage"]
            cached += usage["prompt_tokens_details"]["cached_tokens"]
            total += usage["prompt_tokens"]
            history.append({"role": "assistant", "content": "I see."})
    return cached / total


def hit_rates(server):
    """One key for all is one replica; a new key for each request is taking turns."""
    return {
        "one replica": hit_rate(server, lambda: "same"),
        "by conversation": hit_rate(server),
        "taking turns": hit_rate(server, lambda: uuid.uuid4().hex),
    }

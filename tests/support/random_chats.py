"""Seeded random texts, conversations and options, of the kinds that agents send."""

import json

WORDS = [
    "the",
    " a",
    " 한국어",
    "🙂",
    "中文",
    " ñ",
    "e\u0301",
    "مرحبا",
    '"',
    "\\",
    "\n",
    "\n\n",
    " ",
]
WORDS += [
    "  ",
    "\t",
    "%s",
    "%(id)b",
    "\u2028",
    "\x00",
    "\x7f",
    "123",
    "<",
    "|",
    ">",
    "<|",
    " and",
    "_",
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def text(rng, specials, most=12):
    """Holds special tokens too, whole and cut, as a user might type them."""
    words = rng.choices(WORDS, k=rng.randint(1, most))
    for special in rng.choices(specials, k=rng.choice([0, 0, 1, 3])):
        typed = rng.choice([special, special, special[:-1], special[1:]])
        words.insert(rng.randint(0, len(words)), typed)
    return "".join(words)


def tool(name, **more):
    function = {"name": name, "description": f"날씨 for <{name}>", "parameters": CITY}
    return {"type": "function", "function": function | more}


def turn(rng, specials):
    """The messages that an agent adds between two requests."""

    def content():
        plain = text(rng, specials)
        parts = [{"type": "text", "text": text(rng, specials)} for _ in range(2)]
        return rng.choice([plain, plain, plain, plain, parts, ""])

    answer = {"role": "assistant", "content": content()}
    answer |= rng.choice([{}, {}, {"reasoning_content": "so"}, {"refusal": None, "name": "bot"}])
    answer |= some_of(rng, {"annotations": [], "provider_specific_fields": {"a": None}}, 0.2)
    if rng.random() < 0.5:
        return [answer, {"role": "user", "content": content()}]
    arguments = rng.choice([json.dumps({"city": text(rng, specials)}), "{}", ""])
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}, "id": "c1"}
    answer |= {"tool_calls": [call]} | rng.choice([{}, {"content": None}])
    return [answer, {"role": "tool", "content": content(), "tool_call_id": "c1"}]


def conversation(rng, specials, turns):
    """The messages of each request of one conversation."""
    role = rng.choice([None, "system", "system", "developer"])
    messages = [{"role": role, "content": text(rng, specials, 40)}] if role else []
    messages += [{"role": "developer", "content": text(rng, specials)}] * (rng.random() < 0.1)
    messages += [{"role": "user", "content": text(rng, specials)}]
    for _ in range(turns):
        yield list(messages)
        messages += turn(rng, specials)


def some_of(rng, fields, share):
    return {name: value for name, value in fields.items() if rng.random() < share}


def options(rng, is_chat):
    """What stays the same from one request of a client to the next."""
    body = {"stream": rng.random() < 0.75}
    if body["stream"] and rng.random() < 0.6:
        body["stream_options"] = {"include_usage": rng.random() < 0.8}
    optional = {"model": "tiny", "temperature": rng.choice([0, 0.7]), "top_p": 0.9, "top_k": 40}
    optional |= {"stop": [rng.choice(["e", " and", "국어"])], "include_stop_str_in_output": True}
    optional |= {"skip_special_tokens": False, "min_tokens": 2, "logit_bias": {"7": 3}, "n": 1}
    optional |= {"cache_salt": rng.choice("ab"), "add_special_tokens": rng.random() < 0.5}
    optional |= {"response_format": {"type": "json_object"}, "ignore_eos": True}
    optional |= {"metadata": {"a": "b"}, "store": True, "use_beam_search": False, "suffix": None}
    body |= some_of(rng, optional, 0.2)
    if not is_chat:
        return body
    if rng.random() < 0.6:
        body["tools"] = [tool("weather"), tool("time", **some_of(rng, {"strict": True}, 0.2))]
        named = {"type": "function", "function": {"name": "weather"}}
        body |= some_of(rng, {"tool_choice": rng.choice(["none", "auto", "required", named])}, 0.4)
        body |= some_of(rng, {"parallel_tool_calls": False}, 0.25)
    thinking = {rng.choice(["enable_thinking", "thinking"]): rng.random() < 0.5}
    optional = {"chat_template_kwargs": thinking, "include_reasoning": False, "logprobs": False}
    optional |= {"reasoning_effort": "low", "add_generation_prompt": True, "store": False}
    return body | some_of(rng, optional, 0.15)


def own_fields(rng, names):
    """New values for fields that differ from one request of a client to the next."""
    values = {"max_tokens": rng.choice([1, 2, 5, 40, 200, 200, 4090, 5000]), "user": "someone"}
    values |= {"max_completion_tokens": rng.choice([3, 300]), "seed": rng.randrange(-1, 9)}
    values |= {"priority": rng.randint(-2, 2), "request_id": rng.choice(['a"id":"?"%', "요청"])}
    return {name: values[name] for name in names}

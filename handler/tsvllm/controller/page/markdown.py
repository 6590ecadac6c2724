"""Turns a reply's Markdown into a tree, from which the page builds elements and parses no HTML."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from tsvllm.errors import RequestError

# The parser drops whatever is nested more than 100 deep, so we refuse such a text before that.
_MAX_DEPTH = 60
# A usual reply takes milliseconds, but one of 100,000 brackets would take many seconds.
_PATIENCE_S = 2
# A thread of its own, so that long texts can hold up neither the event loop nor work on files.
_THREAD = ThreadPoolExecutor(1, thread_name_prefix="markdown")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Any other link stays the text that it was."""
        return url.lower().startswith(("http://", "https://", "mailto:"))


def _stop_if_late(state: Any, *_: object) -> bool:
    """A rule that matches nothing, and that the parser tries first at each step."""
    if time.monotonic() > state.env["deadline"]:
        raise RequestError("The text takes too long to parse.")
    return False


_PARSER = _Parser("js-default")  # CommonMark with tables and strikethrough, where HTML is text
_PARSER.block.ruler.before("table", "deadline", _stop_if_late)
_PARSER.inline.ruler.before("text", "deadline", _stop_if_late)


async def markdown_tree(text: str) -> list[Any]:
    """Each node is a string, or a list of a tag, its attributes and its children."""
    env = {"deadline": time.monotonic() + _PATIENCE_S}
    return await asyncio.wrap_future(_THREAD.submit(lambda: _tree(_PARSER.parse(text, env))))


def _tree(tokens: list[Token]) -> list[Any]:
    """The library's own tree takes quadratic time for a text that is deeply nested."""
    open_lists: list[list[Any]] = [[]]
    for token in (each for each in tokens if not each.hidden):
        if token.nesting < 0:
            open_lists.pop()
        else:
            open_lists[-1] += _nodes(token)
        if token.nesting > 0:
            open_lists.append(open_lists[-1][-1][2])
        if len(open_lists) > _MAX_DEPTH:
            raise RequestError("The text is nested too deeply.")
    return open_lists[0]


def _nodes(token: Token) -> list[Any]:
    children = _tree(token.children or [])
    match token.type:
        case "inline":
            return children
        case "text" | "text_special":
            return [token.content]
        case "softbreak":
            return ["\n"]
        case "code_inline":
            return [["code", {}, [token.content]]]
        case "fence" | "code_block":
            return [["pre", {"tabindex": 0}, [["code", {}, [token.content]]]]]
        case "link_open" | "image":  # an image becomes a link, so that the browser fetches nothing
            source = token.attrs.get("src", "")
            link = {"href": token.attrs.get("href") or source or None, "rel": "noreferrer"}
            return [["a", link | {"target": "_blank"}, children or [source]]]
        case "heading_open":  # the page itself has the first two levels
            return [[f"h{min(int(token.tag[1]) + 2, 6)}", {}, []]]
    alignment = str(token.attrs.get("style", "")).removeprefix("text-align:") or None
    return [[token.tag, {"start": token.attrs.get("start"), "class": alignment}, []]]

"""Turns a reply's Markdown into a tree, from which the page builds elements and parses no HTML."""

from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from tsvllm.errors import RequestError

# The parser drops whatever is nested more than 100 deep, so we refuse such a text before that.
_MAX_DEPTH = 60


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Any other link stays the text that it was."""
        return url.lower().startswith(("http://", "https://", "mailto:"))


_PARSER = _Parser("js-default")  # CommonMark with tables and strikethrough, where HTML is text


def markdown_tree(text: str) -> list[Any]:
    """Each node is a string, or a list of a tag, its attributes and its children."""
    try:
        return _nodes(SyntaxTreeNode(_PARSER.parse(text)), depth=0)
    except RecursionError:
        raise RequestError("The text is nested too deeply.") from None


def _nodes(node: SyntaxTreeNode, depth: int) -> list[Any]:
    if depth > _MAX_DEPTH:
        raise RecursionError
    children = [each for child in node.children for each in _nodes(child, depth + 1)]
    match node.type:
        case "text" | "text_special" | "softbreak":
            return [node.content if node.type != "softbreak" else "\n"]
        case "code_inline":
            return [["code", {}, [node.content]]]
        case "fence" | "code_block":
            return [["pre", {"tabindex": 0}, [["code", {}, [node.content]]]]]
        case "link" | "image":  # an image becomes a link, so that the browser fetches nothing
            href = node.attrs.get("href") or node.attrs.get("src") or None
            link = {"href": href, "target": "_blank", "rel": "noreferrer"}
            return [["a", link, children or [href or ""]]]
        case "heading":  # the page itself has the first two levels
            return [[f"h{min(int(node.tag[1]) + 2, 6)}", {}, children]]
    if node.is_root or node.hidden or not node.tag:
        return children
    alignment = str(node.attrs.get("style", "")).removeprefix("text-align:") or None
    return [[node.tag, {"start": node.attrs.get("start"), "class": alignment}, children]]

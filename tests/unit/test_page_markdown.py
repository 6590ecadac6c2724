"""The tree that the page draws for a reply's Markdown."""

import asyncio
import random

import pytest

from tsvllm.controller.page import markdown
from tsvllm.errors import RequestError

TAGS = "p h3 h4 h5 h6 hr br ul ol li pre code blockquote table thead tbody tr th td strong em s a"


def markdown_tree(text):
    return asyncio.run(markdown.markdown_tree(text))


def outline(nodes):
    return "".join(n if isinstance(n, str) else f"{n[0]}({outline(n[2])})" for n in nodes)


def elements(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from elements(node[2])


@pytest.mark.parametrize(
    ("text", "drawn"),
    [
        ("    a *b*", "pre(code(a *b*\n))"),
        ("- a\n\t- b\n- c", "ul(li(aul(li(b)))li(c))"),
        ("[a [b]](http://h/(c))", "p(a(a [b]))"),
        ("*a **b** c*", "p(em(a strong(b) c))"),
        (r"\*a\* \<b\> &amp; 1\.", "p(*a* <b> & 1.)"),
        (r"![a\*](http://h/i.png) ![](http://h/i.png)", "p(a(a*) a(http://h/i.png))"),
        ("a | b\n-|-\n`c` | d\\|", "table(thead(tr(th(a)th(b)))tbody(tr(td(code(c))td(d|))))"),
        ("Title\n===\n~~a~~\nb", "h3(Title)p(s(a)\nb)"),
        ("<b>a</b> [b](JavaScript:c) <data:d>", "p(<b>a</b> [b](JavaScript:c) <data:d>)"),
    ],
)
def test_it_is_commonmark_with_tables(text, drawn):
    assert outline(markdown_tree(text)) == drawn


def test_no_text_gives_a_foreign_element_or_link():
    rng = random.Random(0)
    marks = ["*", "**", "_", "`", "```\n", "\n", "\n\n", "- ", "1. ", "\t", "> ", "# ", "|", "|-|"]
    marks += ["[", "](", "](javascript:", "]: ", ")", "![", "http://h", "<", ">", "\\", "~~", "a "]
    seen = set()
    for _ in range(500):
        for tag, attributes, _ in elements(markdown_tree("".join(rng.choices(marks, k=40)))):
            seen.add(tag)
            assert attributes.keys() <= {"href", "target", "rel", "tabindex", "start", "class"}
            assert (attributes.get("href") or "http://").startswith("http://")
    assert {"a", "li", "pre"} <= seen <= set(TAGS.split())


@pytest.mark.parametrize(
    "text", ["> " * 5000 + "a", "- " * 70 + "a", "*a " * 2000 + "b* " * 2000], ids=len
)
def test_what_is_nested_too_deeply_is_refused_and_not_cut(text):
    with pytest.raises(RequestError, match="too deeply"):
        markdown_tree(text)


def test_a_text_that_would_keep_the_parser_busy_is_given_up(monkeypatch):
    monkeypatch.setattr(markdown, "_PATIENCE_S", 0.05)
    with pytest.raises(RequestError, match="too long"):
        markdown_tree("[" * 128_000)

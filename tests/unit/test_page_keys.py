"""The edits of keys that the page must refuse."""

import asyncio

import pytest

from teams import add_key
from tsvllm.controller.http.web import Caller
from tsvllm.controller.keys.table import KeyTable
from tsvllm.controller.page.keys import KeyEdit, edit_key, key_list
from tsvllm.controller.usage.spending import Spending
from tsvllm.errors import TsvllmError


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "keys.yaml"
    add_key(path, "ann", "--role", "admin")
    add_key(path, "old", "--role", "admin", "--expires", "2020-01-01")
    return KeyTable(path, Spending(0), lambda entries: None)


def edit(table, *fields, by="ann"):
    return asyncio.run(edit_key(table, Caller(by), KeyEdit(*fields)))


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (("revoke", "ann"), "nobody to manage"),
        (("set", "ann", {"role": "user"}), "nobody to manage"),
        (("set", "ann", {"role": ""}), "nobody to manage"),
        (("set", "ann", {"expires": "1h"}), "nobody to manage"),
        (("set", "ann", {"sha256": "0" * 64}), "no setting 'sha256'"),
        (("add", "ann"), "already has"),
        (("add", "a\nb"), "a name is"),
    ],
)
def test_a_bad_edit_changes_nothing(table, fields, problem):
    before = table.path.read_text()
    with pytest.raises(TsvllmError, match=problem):
        edit(table, *fields)
    assert table.path.read_text() == before


def test_of_two_admins_who_revoke_each_other_one_stays(table):
    async def both():
        pairs = [("ann", "bo"), ("bo", "ann")]
        edits = [edit_key(table, Caller(by), KeyEdit("revoke", name)) for by, name in pairs]
        return await asyncio.gather(*edits, return_exceptions=True)

    add_key(table.path, "bo", "--role", "admin")
    assert asyncio.run(both()).count(None) == 1
    assert len(table.keys.keys() & {"ann", "bo"}) == 1


def test_a_fixed_key_may_revoke_the_last_admin_of_the_file(table):
    edit(table, "revoke", "ann", by="api-key-1")
    assert list(table.keys) == ["old"]


@pytest.mark.parametrize("text", [None, "", "keys: ["])
def test_a_lost_or_broken_file_is_not_replaced_by_one_with_only_the_new_key(table, text):
    before = table.path.read_text()
    table.path.unlink() if text is None else table.path.write_text(text)
    with pytest.raises(TsvllmError, match="last good keys stay"):
        edit(table, "add", "bo")
    assert [key["name"] for key in key_list(table)["keys"]] == ["ann", "old"]
    table.path.write_text(before)
    assert edit(table, "add", "bo").startswith("tsv-")
    assert list(table.keys) == ["ann", "old", "bo"]


def test_the_list_holds_no_digest_and_says_when_there_is_no_file(table):
    assert table.keys["ann"].sha256 not in str(key_list(table))
    table = KeyTable(None, Spending(0), lambda entries: None)
    assert "has no keys file" in key_list(table)["why_locked"]
    with pytest.raises(TsvllmError, match="has no keys file"):
        edit(table, "add", "bo", by="")

"""`tsvllm keys`, and the file as people edit it."""

import hashlib
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from servers import tsvllm
from teams import keys
from tsvllm.cli import main
from tsvllm.controller.keys.edit import KeysFile
from tsvllm.controller.keys.file import Key, read_keys
from tsvllm.errors import ConfigError

A, B = "a" * 64, "b" * 64
CLEAN = f"""\
format_version: 1
keys:
  # the first
  ann:
    sha256: {A}
    models: [x, '1.10']
    max_in_flight: 2
  # the second
  007:
    sha256: {B}
    role: admin
"""
KEYS = {"ann": Key(A, models=("x", "1.10"), max_in_flight=2), "007": Key(B, role="admin")}
AS_SAVED = {
    "clean": CLEAN.encode(),
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": CLEAN.encode("utf-16"),
    "no last line break": CLEAN.strip().encode(),
    "wider indents": CLEAN.replace("  ", "    ").encode(),
    "as flags": CLEAN.replace("max_in_flight", "max-in-flight").encode(),
    "commas": CLEAN.replace("[x, '1.10']", "x, 1.10").encode(),
    "capitals": CLEAN.replace(A, A.upper()).replace("admin", "Admin").encode(),
    "version last": (CLEAN.partition("\n")[2] + "format_version: '1'\n").encode(),
    "braces": (
        f"{{format_version: 1, keys: {{ann: {{sha256: {A}, models: [x, '1.10'], "
        f"max_in_flight: 2}}, 007: {{sha256: {B}, role: admin}}}}}}"
    ).encode(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.yaml"


def test_add_prints_the_key_alone_and_stores_its_digest(path, capsys):
    limits = ["--models", "a,b", "--tokens-per-minute", "500", "--weight", "0.5"]
    assert main(["keys", "add", "지수", "--keys", str(path), *limits]) == 0
    [secret] = capsys.readouterr().out.splitlines()
    digest = hashlib.sha256(secret.encode()).hexdigest()
    assert read_keys(path) == {"지수": Key(digest, "user", ("a", "b"), 0, 500, 0.5)}
    assert secret not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0

    assert main(["keys", "list", "--keys", str(path)]) == 0
    row = capsys.readouterr().out.splitlines()[1]
    assert row.split() == ["지수", "user", "a,b", "-", "500", "0.5", "-", "-", "-", "-"]
    assert main(["keys", "revoke", "지수", "--keys", str(path)]) == 0
    assert read_keys(path) == {}


def test_a_rotated_key_keeps_its_settings(path):
    old = keys(path, "add", "bob", "--team", "search", "--tokens-per-day", 5, "--expires", "9d")
    before = read_keys(path)["bob"]
    new = keys(path, "rotate", "bob")
    assert new != old
    assert read_keys(path)["bob"] == replace(
        before, sha256=hashlib.sha256(new.encode()).hexdigest()
    )


def test_only_the_keys_of_one_team_share_a_cache_scope(path):
    def scope(name, *options):
        keys(path, "add", name, *options)
        return read_keys(path)[name].cache_scope

    scopes = [scope("x"), scope("y"), scope("a", "--team", "x"), scope("b", "--team", "y")]
    keys(path, "revoke", "x")
    assert len({*scopes, scope("x"), None}) == 6
    assert scope("c", "--team", "x") == scopes[2]
    assert scope("d", "--team", "api-keys") is None


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["add", "bob", "--team", "a b"], "'team' is up to 64"),
        (["rotate", "bob"], "has no key named 'bob'"),
        (["add", "ann"], "already has a key named 'ann'"),
        (["add", "a b"], "a name is up to 64"),
        (["add", "api-key-1"], "keeps the name"),
        (["add", "bo", "--max-in-flight", "0"], "must be above 0"),
        (["add", "bo", "--weight", "nan"], "must be a number"),
        (["add", "bo", "--models", ""], "'models' is empty"),
        (["add", "bo", "--tokens-per-day", "-1"], "must be above 0"),
        (["add", "bo", "--expires", "01/02/2027"], "a date such as 2027-01-31"),
        (["add", "bo", "--expires", "3m"], "a duration such as"),
        (["set", "ann"], "name a setting"),
        (["set", "ann", "--role", "root"], "'role' must be"),
        (["set", "bo", "--weight", "2"], "has no key named 'bo'"),
        (["revoke", "bo"], "has no key named 'bo'"),
    ],
)
def test_a_bad_command_prints_no_key_and_changes_nothing(path, capsys, words, problem):
    path.write_text(CLEAN)
    assert main(["keys", *words, "--keys", str(path)]) == 2
    printed = capsys.readouterr()
    assert (printed.out, path.read_text()) == ("", CLEAN)
    assert problem in printed.err


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_is_read_and_edited_however_it_was_saved(path, form):
    path.write_bytes(AS_SAVED[form])
    assert read_keys(path) == KEYS
    file = KeysFile(path)
    _, added = file.add("no", {})
    file.change("ann", {"max_in_flight": "3"}, unset=["models"])
    file.change("007", {"tokens_per_day": "9"})
    assert read_keys(path)["ann"] == Key(A, max_in_flight=3)
    file.revoke("ann")
    assert read_keys(path) == {"007": Key(B, "admin", tokens_per_day=9), "no": added}
    assert ("# the second" in path.read_text()) == (form != "braces")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("max_in_flight", "max_inflight", ":7: unknown setting 'max_inflight'.*'max_in_flight'"),
        ("flight: 2", "flight:", ":7: 'max_in_flight' has no value"),
        ("flight: 2", "flight: 1,000", ":7: 'max_in_flight' must be a whole number"),
        ("[x, '1.10']", "[]", ":6: 'models' is empty"),
        ("role: admin", "expires: 30d", ":11: 'expires' must be a date"),
        ("admin", "root", ":11: 'role' must be"),
        ("007", "ann", ":9: 'ann' is set twice"),
        (B, A, ":9: '007' has the same key as 'ann'"),
        (B, "tsv-pasted", ":10: 'sha256' must be [^-]*SHA-256[^-]*$"),
        ("    role", "\trole", ":11: .*tab"),
        ("version: 1", "version: 2", ":1: .*format_version: 1"),
        (CLEAN, "", ":1: .*format_version: 1"),
    ],
)
def test_a_broken_edit_is_named_with_its_line(path, old, new, problem):
    path.write_text(CLEAN.replace(old, new))
    with pytest.raises(ConfigError, match=problem):
        read_keys(path)


def test_random_damage_is_read_or_refused_and_never_crashes(path):
    rng = random.Random(0)
    junk = ["", ":", "\n", " ", "- ", "[", "{", "~", "&a ", "*a", "'", "1e99", "\0", "<<: ", "? "]
    refused = 0
    for _ in range(500):
        start = rng.randrange(len(CLEAN))
        path.write_text(CLEAN[:start] + rng.choice(junk) + CLEAN[start + rng.randrange(12) :])
        try:
            read_keys(path)
        except ConfigError:
            refused += 1
    assert 100 < refused < 500


def test_keys_that_are_added_at_once_are_all_kept(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: KeysFile(path).add(f"k{n}", {}), range(16)))
    assert len(read_keys(path)) == 16


def test_a_name_that_the_terminal_cannot_show_is_listed_escaped(path):
    path.write_text(CLEAN.replace("[x,", "[café,"), encoding="utf-8")
    listed = tsvllm("keys", "list", "--keys", path, env={"PYTHONIOENCODING": "ascii"})
    assert "caf\\xe9" in listed.stdout


def test_set_changes_what_it_names_and_keeps_the_key_and_the_comments(path):
    path.write_text(CLEAN.replace("flight: 2", "flight: 2  # she asked for it"))
    changes = ["--max-in-flight", "4", "--tokens-per-month", "900", "--expires", "30d"]
    assert main(["keys", "set", "ann", "--keys", str(path), *changes]) == 0
    ann = read_keys(path)["ann"]
    assert ann == Key(A, "user", ("x", "1.10"), 4, tokens_per_month=900, expires=ann.expires)
    assert ann.expires_at == pytest.approx(time.time() + 30 * 86400, abs=600)
    assert "max_in_flight: 4  # she asked for it" in path.read_text()

    lifted = ["--unset", "tokens-per-month", "--unset", "expires", "--max-in-flight", "2"]
    assert main(["keys", "set", "ann", "--keys", str(path), *lifted]) == 0
    assert read_keys(path) == KEYS


@pytest.mark.parametrize(
    "spelt",
    [
        "2027-01-31",
        "'2027-01-31'",
        "2027-01-31 00:00",
        "2027-01-31t00:00:00z",
        "2027-01-31T09:00+09:00",
    ],
)
def test_an_expiry_is_read_however_it_is_spelt(path, spelt):
    path.write_text(f"{CLEAN}    expires: {spelt}\n")
    assert read_keys(path)["007"].expires_at == 1801353600


def test_keys_that_share_settings_through_an_anchor_keep_them(path):
    shared = CLEAN.replace("ann:", "ann: &ann").replace("role: admin", "<<: *ann")
    second = Key(B, models=("x", "1.10"), max_in_flight=2)
    for change in (["set", "ann", "--max-in-flight", "5"], ["revoke", "ann"]):
        path.write_text(shared)
        assert main(["keys", *change, "--keys", str(path)]) == 0
        assert read_keys(path)["007"] == second


def test_add_on_a_full_disk_prints_no_key_and_leaves_the_file_as_it_was(path):
    def room_for_half_an_entry():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(CLEAN) + 80,) * 2)

    path.write_text(CLEAN)
    words = ["keys", "add", "bo", "--keys", path, "--tokens-per-day", 5]
    added = tsvllm(*words, preexec_fn=room_for_half_an_entry)
    assert (added.returncode, added.stdout, path.read_text()) == (1, "", CLEAN)
    assert "cannot write" in added.stderr

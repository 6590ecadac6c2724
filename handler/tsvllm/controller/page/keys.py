"""An admin's view of the keys, and their edits. The keys file stays the only record of both."""

import asyncio
import json
import logging
import os
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from tsvllm.controller.http.web import Caller
from tsvllm.controller.keys.edit import SETTINGS, KeysFile, settings_of
from tsvllm.controller.keys.table import KeyTable
from tsvllm.errors import RequestError
from tsvllm.keys import FIXED_NAME

log = logging.getLogger("tsvllm")


class KeyEdit(Struct, forbid_unknown_fields=True):
    action: Literal["add", "set", "rotate", "revoke"]
    name: str
    settings: dict[str, str] = {}  # only those that change; an empty text lifts a setting


def key_list(table: KeyTable) -> dict[str, Any]:
    keys = [
        {"name": name, "expires_at": key.expires_at, "budgets": table.budgets(name)}
        | {"settings": {f: value for f, value in settings_of(key).items() if f in SETTINGS}}
        for name, key in table.keys.items()
    ]
    meanings = {name: meaning for name, (_, meaning) in SETTINGS.items()}
    return {"keys": keys, "settings": meanings, "why_locked": _why_locked(table)}


async def edit_key(table: KeyTable, caller: Caller, edit: KeyEdit) -> str | None:
    """Returns the new secret, if there is one."""
    await table.follow()
    if (why := _why_locked(table)) or not table.path:
        raise RequestError(why, 409)
    if unknown := edit.settings.keys() - SETTINGS.keys():
        raise RequestError(f"A key has no setting {min(unknown)!r}.")
    # A fixed key is an admin's whatever the file says, so its holder cannot lock everyone out.
    file = KeysFile(table.path, keeps_an_admin=not FIXED_NAME.fullmatch(caller.name))
    secret = await asyncio.to_thread(_apply, file, edit)
    settings = json.dumps(edit.settings) if edit.action in ("add", "set") else "done"
    log.info("change key=%s keys %s %s: %s", caller.name, edit.action, edit.name, settings)
    await table.follow()
    return secret


def _apply(file: KeysFile, edit: KeyEdit) -> str | None:
    given = {name: text.strip() for name, text in edit.settings.items() if text.strip()}
    match edit.action:
        case "add":
            return file.add(edit.name, given)[0]
        case "rotate":
            return file.rotate(edit.name)[0]
        case "set":
            file.change(edit.name, given, unset=edit.settings.keys() - given.keys())
        case "revoke":
            file.revoke(edit.name)
    return None


def _why_locked(table: KeyTable) -> str:
    if not table.path:
        advice = "Make one with the command tsvllm keys add, and start the server with --keys FILE."
        return f"This server has no keys file. {advice}"
    if table.problem:
        return f"The last good keys stay in force until the file is mended: {table.problem}"
    if _is_read_only(table.path):
        return f"The keys file {table.path} is read-only, so its keys cannot be changed here."
    return ""


def _is_read_only(path: Path) -> bool:
    """Root could write to a file whose mode forbids it, but whoever set that mode meant it."""
    return not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222)

"""The code of exported models. It runs inside Triton's Python backend, and only there."""

import locale
from contextlib import suppress

# Unlike `python`, Triton's interpreter stays with ASCII when no locale is set, and then torch
# cannot read its own files.
if locale.setlocale(locale.LC_CTYPE) in ("C", "POSIX"):
    with suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")

"""The code of exported models. It runs inside Triton's Python backend, and only there."""

import locale
from contextlib import suppress

# Triton's interpreter ignores the locale and opens files as ASCII, which fails on torch's own.
if locale.setlocale(locale.LC_CTYPE) in ("C", "POSIX"):
    with suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")

"""The page at /ui. `static/` is served as it is, and `routes.py` answers its questions."""

"""Where engines run: on this machine (`local`), or on any machine of a Ray cluster (`cluster`).

A remote engine is reached in these steps, each a process of its own:

    worker (`cluster`) -> `driver` -> Ray -> `agent` on the machine -> `remote_engine`

Requests and tokens skip them, and go straight between worker and engine (`sockets`).
"""

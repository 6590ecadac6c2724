-- Each request is counted three times: in its hour, its day and its month, all in UTC.
-- A report on a year can then add up a few long spans in place of millions of hours.
CREATE TABLE IF NOT EXISTS usage (
    span TEXT NOT NULL,  -- 'hour', 'day' or 'month'
    start INTEGER NOT NULL,  -- in seconds since 1970
    key TEXT NOT NULL,  -- the key's name; empty on a server with no keys
    model TEXT NOT NULL,
    team TEXT NOT NULL,  -- the key's team at that time; empty if it had none
    prompt INTEGER NOT NULL,
    cached INTEGER NOT NULL,
    output INTEGER NOT NULL,
    requests INTEGER NOT NULL,
    PRIMARY KEY (span, start, key, model, team)
) WITHOUT ROWID;

-- When a key's tokens_per_minute will have paid for all that it has used.
CREATE TABLE IF NOT EXISTS debts (
    key TEXT PRIMARY KEY,
    paid_at REAL NOT NULL
) WITHOUT ROWID;

-- The latest requests of each key. `Row` in protocol.py explains the columns.
CREATE TABLE IF NOT EXISTS requests (
    job TEXT NOT NULL UNIQUE,
    id TEXT NOT NULL,
    time REAL NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL,
    route TEXT NOT NULL,
    status INTEGER NOT NULL,
    error TEXT,
    prompt INTEGER NOT NULL,
    cached INTEGER NOT NULL,
    output INTEGER NOT NULL,
    total_ms REAL NOT NULL,
    model_wait_ms REAL NOT NULL,
    queue_ms REAL NOT NULL,
    prompt_ms REAL NOT NULL,
    output_ms REAL NOT NULL,
    is_final INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS requests_by_key ON requests (key, status >= 400);
CREATE INDEX IF NOT EXISTS requests_by_time ON requests (time);

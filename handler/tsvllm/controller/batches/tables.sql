-- Each `record` is the JSON of a class in records.py. An id sorts by the time it was made.
CREATE TABLE IF NOT EXISTS files (
    id TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS files_by_key ON files (key, id);

CREATE TABLE IF NOT EXISTS batches (
    id TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS batches_by_key ON batches (key, id);

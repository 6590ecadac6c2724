-- Version 1 had no teams. SQLite cannot add a column to a primary key, so the table is copied.
ALTER TABLE usage RENAME TO usage_without_teams;
CREATE TABLE usage (
    span TEXT NOT NULL,
    start INTEGER NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL,
    team TEXT NOT NULL,
    prompt INTEGER NOT NULL,
    cached INTEGER NOT NULL,
    output INTEGER NOT NULL,
    requests INTEGER NOT NULL,
    PRIMARY KEY (span, start, key, model, team)
) WITHOUT ROWID;
INSERT INTO usage
SELECT span, start, key, model,
       CASE WHEN key GLOB 'api-key-[0-9]*' AND key NOT GLOB 'api-key-*[^0-9]*'
            THEN 'api-keys' ELSE '' END,
       prompt, cached, output, requests
FROM usage_without_teams;
DROP TABLE usage_without_teams;

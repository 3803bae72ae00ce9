-- fencelock's fence on SQLite, format 1. These tables go beside the data that they protect.

-- The newest holder that has entered, for each lock name.
CREATE TABLE IF NOT EXISTS fencelock_marks (
    name  BLOB    NOT NULL PRIMARY KEY,
    token INTEGER NOT NULL,
    claim TEXT    NOT NULL
) WITHOUT ROWID;

-- The idempotency keys of work that was committed.
CREATE TABLE IF NOT EXISTS fencelock_once (
    name    BLOB    NOT NULL PRIMARY KEY,
    created INTEGER NOT NULL -- microseconds since 1970
) WITHOUT ROWID;

-- fencelock's fence on PostgreSQL, format 1. These tables go beside the data that they protect.

-- The newest holder that has entered, for each lock name.
CREATE TABLE IF NOT EXISTS fencelock_marks (
    name  bytea  NOT NULL PRIMARY KEY,
    token bigint NOT NULL,
    claim text   NOT NULL
);

-- The idempotency keys of work that was committed.
CREATE TABLE IF NOT EXISTS fencelock_once (
    name    bytea  NOT NULL PRIMARY KEY,
    created bigint NOT NULL -- microseconds since 1970
);

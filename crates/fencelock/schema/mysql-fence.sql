-- fencelock's fence on MySQL and MariaDB, format 1. These tables go beside the data that they protect.

-- The newest holder that has entered, for each lock name.
CREATE TABLE IF NOT EXISTS fencelock_marks (
    name  VARBINARY(512) NOT NULL PRIMARY KEY,
    token BIGINT NOT NULL,
    claim CHAR(32) CHARACTER SET ascii NOT NULL
) ENGINE = InnoDB;

-- The idempotency keys of work that was committed.
CREATE TABLE IF NOT EXISTS fencelock_once (
    name    VARBINARY(512) NOT NULL PRIMARY KEY,
    created BIGINT NOT NULL -- microseconds since 1970
) ENGINE = InnoDB;

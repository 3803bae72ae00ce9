-- fencelock's lock store on PostgreSQL, format 1. Times are microseconds since 1970.

-- One row for each name that is held or waited for.
CREATE TABLE IF NOT EXISTS fencelock_locks (
    name    bytea  NOT NULL PRIMARY KEY,
    version bigint NOT NULL, -- changes with every write
    token   bigint NOT NULL, -- of the latest grant
    written bigint NOT NULL,
    expires bigint NOT NULL,
    ledger  text   NOT NULL  -- the holders and the queue
) WITH (fillfactor = 70);

-- No token above the highest here has been given out. A grant raises any one of the rows, so that
-- grants of different names seldom wait for each other's commit.
CREATE TABLE IF NOT EXISTS fencelock_tokens (
    slot  integer NOT NULL PRIMARY KEY,
    token bigint  NOT NULL
) WITH (fillfactor = 10);
INSERT INTO fencelock_tokens SELECT generate_series(0, 15), 0 ON CONFLICT DO NOTHING;

-- The two functions below keep their plans from call to call, also behind a pooler that has no
-- prepared statements. The plans must suit a table that has grown since. Names are in hexadecimal.

CREATE OR REPLACE FUNCTION fencelock_read(names text[]) RETURNS SETOF fencelock_locks
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
DECLARE
    wanted text;
BEGIN
    FOREACH wanted IN ARRAY names LOOP
        RETURN QUERY SELECT * FROM fencelock_locks WHERE name = decode(wanted, 'hex');
    END LOOP;
END $$;

-- Replaces each row that still has the version that the client saw. The arrays have one element
-- for each name, in byte order. Returns the token drawn, then 1 or 0 for each name.
CREATE OR REPLACE FUNCTION fencelock_swap(
    names    text[],
    seen     bigint[], -- 0: there was no row
    versions bigint[],
    times    bigint[], -- when the row was read; 0: it was not, and must not have expired
    ttls     bigint[],
    ledgers  text[],   -- empty: delete the row
    draws    integer[], -- how many tokens the change grants
    calls    text[],   -- the client to notify, if any
    durable  boolean
) RETURNS text LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    clock   bigint := date_part('epoch', clock_timestamp()) * 1000000;
    wanted  bytea;
    start   bigint;
    applied text := '';
    granted bytea[] := '{}';
    block   integer := 0;
    drawn   bigint := 0;
BEGIN
    FOR i IN 1 .. cardinality(names) LOOP
        wanted := decode(names[i], 'hex');
        start := coalesce(nullif(times[i], 0), clock);
        IF seen[i] = 0 THEN
            INSERT INTO fencelock_locks
            VALUES (wanted, versions[i], 0, start, start + ttls[i], ledgers[i])
            ON CONFLICT DO NOTHING;
        ELSIF ledgers[i] = '' THEN
            DELETE FROM fencelock_locks
            WHERE name = wanted AND version = seen[i] AND (times[i] > 0 OR expires > clock);
        ELSE
            UPDATE fencelock_locks
            SET version = versions[i], written = start, expires = start + ttls[i],
                ledger = ledgers[i]
            WHERE name = wanted AND version = seen[i] AND (times[i] > 0 OR expires > clock);
        END IF;
        applied := applied || FOUND::integer::text;
        CONTINUE WHEN NOT FOUND;
        IF draws[i] > 0 THEN
            granted := granted || wanted;
            block := greatest(block, draws[i]);
        END IF;
        IF calls[i] <> '' THEN
            PERFORM pg_notify('fencelock_' || calls[i], names[i]);
        END IF;
    END LOOP;

    -- Only now that the rows are locked is every earlier grant of these names sure to be seen.
    IF block > 0 THEN
        INSERT INTO fencelock_tokens AS old
        SELECT pg_backend_pid() % 16, greatest(max(token), clock) + block FROM fencelock_tokens
        ON CONFLICT (slot) DO UPDATE SET token = greatest(old.token + block, excluded.token)
        RETURNING token - block + 1 INTO drawn;
        FOREACH wanted IN ARRAY granted LOOP
            UPDATE fencelock_locks SET token = drawn WHERE name = wanted;
        END LOOP;
    END IF;

    -- A release or a place in the queue that a crash undoes lapses by itself.
    IF NOT durable THEN
        SET LOCAL synchronous_commit = off;
    ELSIF current_setting('synchronous_commit') IN ('off', 'local', 'remote_write') THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    RETURN drawn || ' ' || applied;
END $$;

CREATE TABLE IF NOT EXISTS fencelock_format (version integer NOT NULL PRIMARY KEY);
INSERT INTO fencelock_format VALUES (1) ON CONFLICT DO NOTHING;

-- Takes a schema from version 1 to version 2.
UPDATE format SET version = 2;

-- The keys that recent transactions wrote, for the backups' logs.
CREATE TABLE changes (txid bigint NOT NULL, changed bytea[] NOT NULL);

CREATE INDEX ON changes (txid);

-- One row. `changes` is whole from `floor` on, and is next cut at `next_floor`. The rest describes the primary that
-- was last in use, so that a failover is noticed.
CREATE TABLE history AS
    SELECT 0::bigint AS floor, 0::bigint AS next_floor, NULL::text AS timeline, false AS was_synchronous;

-- One statement, so that a client that stalls holds no lock. The guards stay locked until the commit: under
-- SERIALIZABLE, a fenced batch could still land after its successor had read the state.
CREATE OR REPLACE FUNCTION millrace_commit(guards bytea[], expected bytea[], keys bytea[], new_values bytea[], new_lease bigint)
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    guard record;
    stored bytea;
    holds boolean := true;
BEGIN
    -- Those who share a row pass one who waits to write it, and busy volumes would keep the pool map from ever
    -- changing. These locks only form a fair queue, so a large batch need not take them all.
    FOR guard IN SELECT key, key = ANY (keys) AS is_written
        FROM unnest(guards[:8] || CASE WHEN cardinality(keys) <= 8 THEN keys END) AS key GROUP BY key ORDER BY key
    LOOP
        IF guard.is_written THEN
            PERFORM pg_advisory_xact_lock(hashtextextended(current_schema() || guard.key::text, 0));
        ELSE
            PERFORM pg_advisory_xact_lock_shared(hashtextextended(current_schema() || guard.key::text, 0));
        END IF;
    END LOOP;
    FOR guard IN SELECT * FROM unnest(guards, expected) AS given (key, value) ORDER BY key LOOP
        LOOP
            IF guard.key = ANY (keys) THEN
                SELECT value INTO stored FROM entries WHERE key = guard.key FOR UPDATE;
            ELSE
                SELECT value INTO stored FROM entries WHERE key = guard.key FOR SHARE;
            END IF;
            EXIT WHEN FOUND;
            INSERT INTO entries (key) VALUES (guard.key) ON CONFLICT DO NOTHING;
        END LOOP;
        holds := stored IS NOT DISTINCT FROM guard.value;
        EXIT WHEN NOT holds;
    END LOOP;
    IF holds THEN
        INSERT INTO entries SELECT *, new_lease FROM unnest(keys, new_values) AS given (key, value) WHERE value IS NOT NULL
            ON CONFLICT (key) DO UPDATE SET value = excluded.value, lease = excluded.lease;
        DELETE FROM entries WHERE key = ANY (ARRAY(SELECT key FROM unnest(keys, new_values) AS given (key, value) WHERE value IS NULL));
        IF new_lease IS NULL THEN
            INSERT INTO changes VALUES (txid_current(), keys);
        END IF;
    END IF;
    DELETE FROM entries WHERE key = ANY (guards) AND value IS NULL;
    RETURN holds;
END $$;

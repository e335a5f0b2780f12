-- The functions of schema version 2.
--
-- A request is one call of one of them, so a client that stalls holds no lock, and nothing depends on a session, which
-- a pooler does not keep. Each begins by checking that the server is still the one that its caller has examined.

CREATE FUNCTION millrace_check(started timestamptz) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF started <> pg_postmaster_start_time() THEN
        RAISE 'the server has restarted or failed over';
    END IF;
END $$;

-- Makes this transaction's commit wait for the disk, whatever the server's default is.
CREATE FUNCTION millrace_begin_writing(started timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM millrace_check(started);
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'run ALTER ROLE % SET default_transaction_isolation = ''read committed''', quote_ident(session_user);
    END IF;
    IF current_setting('synchronous_commit') IN ('off', 'local') THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

CREATE FUNCTION millrace_get(started timestamptz, keys bytea[]) RETURNS TABLE (key bytea, value bytea)
LANGUAGE plpgsql STABLE {settings} AS $$
BEGIN
    PERFORM millrace_check(started);
    RETURN QUERY SELECT e.key, e.value FROM entries e WHERE e.key = ANY (keys);
END $$;

-- A stable function has one snapshot, so the scans are of one instant.
CREATE FUNCTION millrace_scan(started timestamptz, starts bytea[], ends bytea[], limits bigint[])
RETURNS TABLE (key bytea, value bytea, scan integer) LANGUAGE plpgsql STABLE {settings} AS $$
BEGIN
    PERFORM millrace_check(started);
    FOR i IN 1 .. cardinality(starts) LOOP
        RETURN QUERY SELECT e.key, e.value, i - 1 FROM entries e
            WHERE e.key >= starts[i] AND e.key < ends[i] ORDER BY e.key LIMIT limits[i];
    END LOOP;
END $$;

CREATE FUNCTION millrace_export(started timestamptz, start bytea, most bigint) RETURNS TABLE (key bytea, value bytea)
LANGUAGE plpgsql STABLE {settings} AS $$
BEGIN
    PERFORM millrace_check(started);
    RETURN QUERY SELECT e.key, e.value FROM entries e WHERE e.key >= start AND e.lease IS NULL ORDER BY e.key LIMIT most;
END $$;

-- Whether many batches at once may be guarded on a key. To share a row's lock costs a multixact each time, of which a
-- database has few, so these keys are locked through 64 advisory locks instead. Those also form a fair queue.
CREATE FUNCTION millrace_is_shared(key bytea) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (key >= 'a' AND key < 'v') OR (key >= 'O' AND key < 'P') OR (key >= 'V' AND key < 'W')
$$;

-- The guards stay locked until the commit: under SERIALIZABLE, a fenced batch could still land after its successor had
-- read the state.
CREATE FUNCTION millrace_commit(
    started timestamptz, guards bytea[], expected bytea[], keys bytea[], new_values bytea[], new_lease bigint
) RETURNS boolean LANGUAGE plpgsql {settings} SET lock_timeout = '4s' AS $$
DECLARE
    guard record;
    stored record;
    holds boolean := true;
    placeholders bytea[] := '{}';
BEGIN
    PERFORM millrace_begin_writing(started);
    FOR guard IN SELECT hashtext(key::text) & 63 AS stripe, bool_or(place > cardinality(guards)) AS is_written
        FROM unnest(guards || keys) WITH ORDINALITY AS given (key, place) WHERE millrace_is_shared(key)
        GROUP BY 1 ORDER BY 1
    LOOP
        IF guard.is_written THEN
            PERFORM pg_advisory_xact_lock(hashtext(current_schema()), guard.stripe);
        ELSE
            PERFORM pg_advisory_xact_lock_shared(hashtext(current_schema()), guard.stripe);
        END IF;
    END LOOP;

    FOR guard IN SELECT * FROM unnest(guards, expected) AS given (key, value) ORDER BY key LOOP
        IF millrace_is_shared(guard.key) THEN
            SELECT value, lease INTO stored FROM entries WHERE key = guard.key;
            -- A lease takes its keys with it, and no advisory lock.
            IF stored.lease IS NOT NULL THEN
                SELECT value, lease INTO stored FROM entries WHERE key = guard.key FOR UPDATE;
            END IF;
        ELSE
            LOOP
                SELECT value, lease INTO stored FROM entries WHERE key = guard.key FOR UPDATE;
                EXIT WHEN FOUND;
                INSERT INTO entries (key) VALUES (guard.key) ON CONFLICT DO NOTHING;
                placeholders := placeholders || guard.key;
            END LOOP;
        END IF;
        holds := stored.value IS NOT DISTINCT FROM guard.value;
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
    IF cardinality(placeholders) > 0 THEN
        DELETE FROM entries WHERE key = ANY (placeholders) AND value IS NULL;
    END IF;
    RETURN holds;
END $$;

-- Grants a lease if `new_ttl_ms` is given, and otherwise renews it. Returns its stamp, or null if it has ended.
CREATE FUNCTION millrace_stamp(started timestamptz, lease bigint, new_ttl_ms bigint) RETURNS bigint
LANGUAGE plpgsql {settings} SET lock_timeout = '4s' AS $$
DECLARE
    given bigint;
BEGIN
    PERFORM millrace_begin_writing(started);
    IF new_ttl_ms IS NULL THEN
        UPDATE leases SET stamp = nextval('stamps') WHERE id = lease RETURNING stamp INTO given;
    ELSE
        INSERT INTO leases VALUES (lease, new_ttl_ms, nextval('stamps')) RETURNING stamp INTO given;
    END IF;
    RETURN given;
END $$;

CREATE FUNCTION millrace_revoke(started timestamptz, lease bigint) RETURNS void
LANGUAGE plpgsql {settings} SET lock_timeout = '4s' AS $$
BEGIN
    PERFORM millrace_begin_writing(started);
    DELETE FROM leases WHERE id = lease;
END $$;

-- Returns the last stamp and, if it is the caller's turn to reap, the lengths that leases have. The server's clock only
-- spaces the turns out. A caller that is `is_new` always gets one, and takes none from those who can judge better.
CREATE FUNCTION millrace_turn(started timestamptz, is_new boolean, OUT last_stamp bigint, OUT ttls_ms bigint[])
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    now_ms bigint := extract(epoch FROM clock_timestamp()) * 1000;
BEGIN
    PERFORM millrace_check(started);
    SELECT CASE WHEN is_called THEN last_value ELSE 0 END INTO last_stamp FROM stamps;
    IF is_new OR abs(now_ms - (SELECT last_value FROM reaped)) >= 400 THEN
        ttls_ms := ARRAY(SELECT DISTINCT ttl_ms FROM leases);
        IF NOT is_new AND cardinality(ttls_ms) > 0 THEN
            PERFORM setval('reaped', now_ms);
        END IF;
    END IF;
END $$;

-- Ends the leases of each length whose stamp is no later than the one given for that length.
CREATE FUNCTION millrace_reap(started timestamptz, ttls_ms bigint[], old_stamps bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '4s' AS $$
BEGIN
    PERFORM millrace_begin_writing(started);
    DELETE FROM leases WHERE id = ANY (ARRAY(
        SELECT id FROM leases WHERE stamp <= old_stamps[array_position(ttls_ms, ttl_ms)] FOR UPDATE SKIP LOCKED
    ));
END $$;

-- Transactions have no order of commit that can be read, so a position is a snapshot: which of them had committed. The
-- table's id comes first, since a copy of the database numbers its transactions afresh.
CREATE FUNCTION millrace_position(started timestamptz) RETURNS text LANGUAGE plpgsql STABLE {settings} AS $$
BEGIN
    PERFORM millrace_check(started);
    RETURN 'changes'::regclass::oid || '/' || txid_current_snapshot();
END $$;

-- What has changed since a position, among the watched keys or else among those with no lease. The row with no key has
-- the new position, and is missing if the old one has been forgotten.
CREATE FUNCTION millrace_changes(started timestamptz, table_id text, since_text text, is_watch boolean)
RETURNS TABLE (key bytea, value bytea, until text) LANGUAGE plpgsql STABLE {settings} AS $$
DECLARE
    since txid_snapshot := since_text::txid_snapshot;
BEGIN
    PERFORM millrace_check(started);
    IF table_id <> 'changes'::regclass::oid::text
        OR txid_snapshot_xmax(since) > txid_snapshot_xmax(txid_current_snapshot())
        OR txid_snapshot_xmin(since) < (SELECT floor FROM history)
    THEN
        RETURN;
    END IF;
    RETURN QUERY SELECT NULL::bytea, NULL::bytea, millrace_position(started);
    IF is_watch THEN
        RETURN QUERY SELECT touched.key, (SELECT e.value FROM entries e WHERE e.key = touched.key), NULL::text FROM (
            SELECT DISTINCT n.key FROM news n
            WHERE txid >= txid_snapshot_xmin(since) AND NOT txid_visible_in_snapshot(txid, since)
        ) AS touched;
    ELSE
        RETURN QUERY SELECT touched.key, (SELECT e.value FROM entries e WHERE e.key = touched.key AND lease IS NULL), NULL::text FROM (
            SELECT DISTINCT unnest(changed) AS key FROM changes
            WHERE txid >= txid_snapshot_xmin(since) AND NOT txid_visible_in_snapshot(txid, since)
        ) AS touched;
    END IF;
END $$;

-- Forgets the changes from before the previous call, and returns the size of the metadata.
CREATE FUNCTION millrace_trim(started timestamptz) RETURNS bigint LANGUAGE plpgsql {settings} SET lock_timeout = '4s' AS $$
DECLARE
    cut bigint;
BEGIN
    PERFORM millrace_begin_writing(started);
    UPDATE history SET floor = next_floor, next_floor = txid_snapshot_xmin(txid_current_snapshot()) RETURNING floor INTO cut;
    DELETE FROM changes WHERE txid < cut;
    DELETE FROM news WHERE txid < cut;
    RETURN pg_total_relation_size('entries');
END $$;

CREATE FUNCTION millrace_is_watched(key bytea) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (key >= 'l' AND key < 'q') OR substr(key, 1, 1) IN ('C', 'M', 'O', 'V')
$$;

-- A trigger, so that it also sees the keys that go with a lease.
CREATE FUNCTION millrace_announce() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO news VALUES (txid_current(), coalesce(OLD.key, NEW.key));
    PERFORM pg_notify(current_schema(), '');
    RETURN NULL;
END $$;

CREATE TRIGGER announce_new AFTER INSERT ON entries
    FOR EACH ROW WHEN (millrace_is_watched(NEW.key)) EXECUTE FUNCTION millrace_announce();
CREATE TRIGGER announce_old AFTER UPDATE OR DELETE ON entries
    FOR EACH ROW WHEN (millrace_is_watched(OLD.key)) EXECUTE FUNCTION millrace_announce();

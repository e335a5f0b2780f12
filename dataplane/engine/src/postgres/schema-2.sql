-- Takes a schema from version 1 to version 2.
UPDATE format SET version = 2;

-- The keys that recent transactions wrote, for the backups' logs.
CREATE TABLE changes (txid bigint NOT NULL, changed bytea[] NOT NULL);
CREATE INDEX ON changes (txid);

-- The same for the watched keys alone, with those that are leased.
CREATE TABLE news (txid bigint NOT NULL, key bytea NOT NULL);
CREATE INDEX ON news (txid);

-- One row. `changes` and `news` are whole from `floor` on, and are next cut at `next_floor`. The rest describes the
-- primary that was last in use, so that a failover is noticed.
CREATE TABLE history AS
    SELECT 0::bigint AS floor, 0::bigint AS next_floor, NULL::text AS timeline, false AS was_synchronous;

-- Each grant and renewal takes the next stamp. `reaped` has the time of the last search for leases that have run out.
CREATE SEQUENCE stamps;
CREATE SEQUENCE reaped;
ALTER TABLE leases RENAME renewals TO stamp;
UPDATE leases SET stamp = nextval('stamps');

DROP FUNCTION IF EXISTS millrace_commit;

-- Version 1. A row whose value is null exists only within millrace_commit, so that an absent key can be locked.
CREATE TABLE format AS SELECT 1 AS version;

CREATE TABLE leases (id bigint PRIMARY KEY, ttl_ms bigint NOT NULL, renewals bigint NOT NULL);

CREATE TABLE entries (key bytea PRIMARY KEY, value bytea, lease bigint REFERENCES leases ON DELETE CASCADE)
    WITH (fillfactor = 90, autovacuum_vacuum_scale_factor = 0.02);

CREATE INDEX ON entries (lease) WHERE lease IS NOT NULL;

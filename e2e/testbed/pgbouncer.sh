#!/usr/bin/env bash
# A real PgBouncer in transaction mode, in the foreground, before a server that postgres.sh runs. It listens on that
# server's address, at port 6432, and is given the settings that the manual gives.
#
#   pgbouncer.sh DIR    DIR is the server's. DIR/pooler gets the uri and ca.crt that lead through PgBouncer.
set -euo pipefail
cd "$1"
[[ $(<uri) =~ @([0-9.]+):([0-9]+)/ ]]
ip=${BASH_REMATCH[1]} port=${BASH_REMATCH[2]}
mkdir -p pooler
cp ca.crt pooler
echo '"millrace" "millrace-test"' >pooler/users
cat >pooler/pgbouncer.ini <<END
[databases]
postgres = host=$ip port=$port
[pgbouncer]
pool_mode = transaction
max_client_conn = 10000
default_pool_size = 20
listen_addr = $ip
listen_port = 6432
unix_socket_dir =
auth_type = scram-sha-256
auth_file = pooler/users
client_tls_sslmode = require
client_tls_cert_file = server.crt
client_tls_key_file = server.key
server_tls_sslmode = require
server_login_retry = 1
query_wait_timeout = 3
END
sed "s/:$port\//:6432\//" uri >pooler/uri.new && mv pooler/uri.new pooler/uri
ulimit -n "$(ulimit -Hn)"
# It refuses to run as root, as PostgreSQL does.
as_user=()
((EUID != 0)) || as_user=(unshare --map-user=65534 --map-group=65534)
exec "${as_user[@]}" pgbouncer pooler/pgbouncer.ini

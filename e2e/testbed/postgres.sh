#!/usr/bin/env bash
# A real PostgreSQL server for tests, in the foreground, that takes only TLS and a password. SIGQUIT crashes it.
#
#   postgres.sh IP PORT DIR [SERVER OPTION...]    DIR also gets uri and ca.crt, which is what Millrace needs
set -euo pipefail
ip=$1 port=$2
mkdir -p "$3" && cd "$3"
shift 3
programs=$(dirname "$(realpath "$(command -v initdb)")")
# It refuses to run as root. In a user namespace it does not look like root, and still reaches its files.
as_user=()
((EUID != 0)) || as_user=(unshare --map-user=65534 --map-group=65534)
if [[ ! -e uri ]]; then
    certify=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2)
    "${certify[@]}" -subj /CN=authority -keyout ca.key -out ca.crt 2>/dev/null
    "${certify[@]}" -subj /CN=postgres -CA ca.crt -CAkey ca.key -addext "subjectAltName=IP:$ip" \
        -addext basicConstraints=CA:FALSE -keyout server.key -out server.crt 2>/dev/null
    echo millrace-test >password
    "${as_user[@]}" "$programs/initdb" --no-sync --no-locale --auth=scram-sha-256 --username=millrace --pwfile=password data >/dev/null
    printf 'hostssl %s all all scram-sha-256\n' all replication >data/pg_hba.conf
    echo "postgresql://millrace:millrace-test@$ip:$port/postgres" >uri.new && mv uri.new uri
fi
exec "${as_user[@]}" "$programs/postgres" -D data -h "$ip" -p "$port" -k '' -c ssl=on \
    -c "ssl_cert_file=$PWD/server.crt" -c "ssl_key_file=$PWD/server.key" "$@"

#!/usr/bin/env bash
# A pool of one storage node whose metadata is in etcd or PostgreSQL, in the foreground. The engine ends with it.
#
#   node.sh etcd|postgres IP    IP is a loopback address that nothing else uses
#
# It runs $MILLRACE on what the current folder holds, and starts empty where that is absent:
#
#   state/drives/     a folder for each drive
#   member/           the data of the one etcd member
#   metadata.sql      a dump, which a new PostgreSQL server loads
#
# The rest of state/ is laid out as by `millrace local`, so commands reach the pool with `--state state`.
# DRIVES (4) and PROTECTION (2+1) give the pool's shape. The metrics on IP:7402 ask for the token in state/metrics-token.
set -euo pipefail
engine=$1 ip=$2 protection=${PROTECTION:-2+1}
mapfile -t drives < <(seq -f /drives/%g 0 $((${DRIVES:-4} - 1)))
mkdir -p "${drives[@]/#/state}" state/keys
printf '{"format":1,"drives":{"folders":%d},"protection":[%s]}\n' ${#drives[@]} "${protection/+/,}" >state/pool.json
openssl rand -hex 16 >state/metrics-token
printf %s "$ip:7401" >state/endpoint
(
    cd state/keys
    certify=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2)
    "${certify[@]}" -subj /CN=authority -keyout ca.key -out ca.crt 2>/dev/null
    "${certify[@]}" -subj /CN=millrace -CA ca.crt -CAkey ca.key -addext "subjectAltName=DNS:millrace,IP:$ip" \
        -addext basicConstraints=CA:FALSE -keyout tls.key -out tls.crt 2>/dev/null
    openssl rand -hex 32 >cluster.key
)

# await CMD...: until that succeeds, or the engine ends.
await() {
    until "$@" &>/dev/null; do
        kill -0 $! 2>/dev/null || { cat engine.log >&2; exit 1; }
        sleep 0.1
    done
}

if [[ $engine == etcd ]]; then
    founding=null
    [[ -d member ]] || founding='{"token": "test", "is_reset": false}'
    mkdir -p member
    echo "{\"members\": {\"one\": \"$ip\"}, \"chosen_unix_s\": 0, \"client_port\": 7404, \"peer_port\": 7405, \"founding\": $founding}" >roster.json
    setpriv --pdeathsig KILL "$MILLRACE" etcd --node one --keys state/keys --roster roster.json --data-dir member \
        --metrics-address "$ip:7406" &>engine.log &
    await bash -c ": </dev/tcp/$ip/7404"
    choice=--etcd=https://$ip:7404
else
    [[ -d postgres || ! -e metadata.sql ]] || dump=metadata.sql
    setpriv --pdeathsig QUIT "$(dirname "$0")/postgres.sh" "$ip" 5432 postgres &>engine.log &
    await test -e postgres/uri
    psql=("$(dirname "$(realpath "$(command -v initdb)")")/psql" --no-psqlrc --quiet --set ON_ERROR_STOP=1 "$(<postgres/uri)")
    await "${psql[@]}" --command ''
    [[ ! ${dump:-} ]] || "${psql[@]}" --file "$dump" >/dev/null
    choice=--postgres=postgres
fi
# The lock is how those commands tell that the pool is running.
RUST_LOG=${RUST_LOG:-warn} exec flock --no-fork state "$MILLRACE" storage "$choice" --node one --keys state/keys --domain-per-drive \
    --host-root "$PWD/state" "${drives[@]/#/--drive-directory=}" --mount-root state/devices \
    --data-address "$ip:7400" --metadata-address "$ip:7401" --metrics-address "$ip:7402" --metrics-token-file state/metrics-token

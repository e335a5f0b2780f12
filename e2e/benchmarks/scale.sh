#!/usr/bin/env bash
# `make bench-scale`: many files on each engine, and 8 and 140 clients.
#
# CLIENTS, FILES and ENGINES choose other numbers, and fewer engines.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
((EUID == 0)) || die "the servers' network namespace needs root"
[[ ${1:-} == inside ]] || exec unshare --net --mount "$0" inside
millrace=$CARGO_TARGET_DIR/release/millrace scale=$CARGO_TARGET_DIR/release/examples/scale
read -ra clients <<<"${CLIENTS-8 140 8 140 8 140 8 140 8 140}"
read -ra files <<<"${FILES-10000 1000000 10000000}"
work=$(mktemp -d /var/tmp/millrace-bench.XXXXXX) processes=()
stop() {
    for process in "${processes[@]}"; do { kill -INT "$process" && wait "$process"; } || true; done
    processes=()
}
trap 'stop; rm -rf --one-file-system "$work"' EXIT
cd "$work"
ip link set lo up

start() {
    "$@" &>>log &
    processes=($! "${processes[@]}")
}
await() { timeout 120 bash -c "until $1; do sleep 0.2; done" 2>/dev/null || die "$(tail log)"; }

for engine in ${ENGINES-embedded etcd postgres}; do
    echo "$engine"
    mkdir -p run/{0..5} run/keys
    keys=run/keys seed=127.0.0.1:7401
    prepared=$("$scale" $keys prepare)
    read -ra flags <<<"$prepared"
    case $engine in
        embedded)
            start "$millrace" local --state run/pool --mount run/mount
            await 'mountpoint -q run/mount'
            keys=run/pool/keys seed=$(<run/pool/endpoint) data=run/pool/metadata.redb
            ;;
        etcd)
            start etcd "${flags[@]}" --data-dir run/etcd --{listen,advertise}-client-urls=https://127.0.0.1:2379 \
                --cert-file $keys/tls.crt --key-file $keys/tls.key --enable-grpc-gateway=false
            choice=--etcd=https://127.0.0.1:2379 data=run/etcd/member/snap
            ;;
        postgres)
            start "$REPOSITORY/e2e/testbed/postgres.sh" 127.0.0.1 5432 run/postgres
            await 'test -e run/postgres/uri'
            choice=--postgres=run/postgres data=run/postgres/data/base
            ;;
        *) die "unknown engine: $engine" ;;
    esac
    if [[ $engine != embedded ]]; then
        start "$millrace" storage "$choice" --node one --keys $keys --domain-per-drive --drive-directory="$work"/run/{0..5} \
            --mount-root run --data-address 127.0.0.1:7400 --metadata-address "$seed" --metrics-address 127.0.0.1:7402
        await 'echo >/dev/tcp/127.0.0.1/7401 && sleep 2'
    fi
    "$scale" $keys --seed "$seed" files --pid "${processes[0]}" "${files[@]}"
    echo "the engine's files take $(du -sm $data | cut -f1) MiB"
    [[ $engine != embedded ]] || "$scale" $keys --seed "$seed" clients "${clients[@]}"
    stop
    rm -rf run
done

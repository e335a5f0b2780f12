#!/usr/bin/env bash
# `make bench-scale`: real processes with many files, many bytes and many clients, and then large pools on the simulated
# clock.
#
# STAGES chooses among the stages at the end. CLIENTS, FILES, POSTGRES_FILES, PETABYTES, INDEX_FILES and NODES choose
# other numbers.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
((EUID == 0)) || die "the servers' network namespace needs root"
[[ ${1:-} == inside ]] || exec unshare --net --mount "$0" inside
millrace=$CARGO_TARGET_DIR/release/millrace scale=$CARGO_TARGET_DIR/release/examples/scale
read -ra clients <<<"${CLIENTS-8 140 8 140 8 140 8 140 8 140}"
read -ra files <<<"${FILES-10000 1000000}"
read -ra postgres_files <<<"${POSTGRES_FILES-10000 1000000 20000000}"
read -ra nodes <<<"${NODES-100 1000}"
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

keys=run/keys seed=127.0.0.1:7401
in_etcd=--etcd=https://127.0.0.1:2379 in_postgres=--postgres=run/postgres
measure() { "$scale" "$keys" --seed "$seed" "$@"; }
size_of() { echo "the engine's files take $(du -sm "$1" | cut -f1) MiB"; }

start_etcd() {
    start etcd "${flags[@]}" --data-dir run/etcd --{listen,advertise}-client-urls=https://127.0.0.1:2379 \
        --cert-file $keys/tls.crt --key-file $keys/tls.key --enable-grpc-gateway=false
}

start_postgres() {
    start "$REPOSITORY/e2e/testbed/postgres.sh" 127.0.0.1 5432 run/postgres
    await 'test -e run/postgres/uri'
}

# start_storage DRIVES FLAG...
start_storage() {
    local drives=()
    for ((drive = 0; drive < $1; drive++)); do
        mkdir -p "run/$drive"
        drives+=(--drive-directory="$work/run/$drive")
    done
    start "$millrace" storage "${@:2}" "${drives[@]}" --node one --keys $keys --domain-per-drive --mount-root run \
        --data-address 127.0.0.1:7400 --metadata-address "$seed" --metrics-address 127.0.0.1:7402
    await 'curl --silent --fail http://127.0.0.1:7402/readyz >/dev/null && sleep 2'
}

stop_storage() {
    kill -INT "${processes[0]}"
    wait "${processes[0]}" || true
    processes=("${processes[@]:1}")
}

# fill ENGINE_FILES COUNT...: grows the volume, notes in `before` what it then is, and stops the storage daemon.
fill() {
    measure files --pid "${processes[0]}" "${@:2}"
    size_of "$1"
    before=$(measure describe)
    stop_storage
}

stage_embedded() {
    start "$millrace" local --state run/pool --mount run/mount
    await 'mountpoint -q run/mount'
    local keys=run/pool/keys seed
    seed=$(<run/pool/endpoint)
    measure files --pid "${processes[0]}" "${files[@]}"
    size_of run/pool/metadata.redb
    ((${#clients[@]} == 0)) || measure clients "${clients[@]}"
}

stage_etcd() {
    local before began
    start_etcd
    start_storage 6 $in_etcd
    fill run/etcd/member/snap "${files[@]}"

    start_postgres
    began=$SECONDS
    start_storage 6 $in_etcd $in_postgres
    until grep -q 'moved the metadata' log; do
        ((SECONDS - began < 3600)) || die "$(tail log)"
        sleep 1
    done
    [[ $(measure describe) == "$before" ]] || die "the pool has changed in its move"
    echo "the move to PostgreSQL takes $((SECONDS - began)) s: $(grep -o 'paused.*' log | tail -1)"
}

stage_postgres() {
    local before began
    start_postgres
    start_storage 6 $in_postgres
    fill run/postgres/data/base "${postgres_files[@]}"

    "$(dirname "$(realpath "$(command -v initdb)")")/psql" -q "$(<run/postgres/uri)" -c 'DROP SCHEMA millrace CASCADE' 2>>log
    start_storage 6 $in_postgres
    began=$SECONDS
    MILLRACE_KEYS=$keys MILLRACE_SEED=$seed "$millrace" restore $in_postgres --pool "${before% *}" &>>log || die "$(tail log)"
    echo "a restore takes $((SECONDS - began)) s"
    [[ $(measure describe) == "$before" ]] || die "the restored pool differs"
}

stage_petabytes() {
    start_etcd
    start_storage 48 $in_etcd
    measure petabytes "${PETABYTES:-5}"
    size_of run/etcd/member/snap
}

stage_index() { measure index "${INDEX_FILES:-50000000}"; }

stage_simulated() { "$CARGO_TARGET_DIR/release/examples/large_pools" "${nodes[@]}"; }

for stage in ${STAGES-embedded etcd postgres petabytes index simulated}; do
    [[ $(type -t "stage_$stage") == function ]] || die "unknown stage: $stage"
    echo "$stage"
    mkdir -p $keys
    prepared=$(measure prepare)
    read -ra flags <<<"$prepared"
    "stage_$stage"
    stop
    rm -rf run
done

#!/usr/bin/env bash
# `make bench-limits`: one stream on a shaped link, reads with two drives lost, and the peaks of memory.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
((EUID == 0)) || die "shaping a link and dropping caches need root"
[[ ${1:-} == inside ]] || exec unshare --net --mount "$0" inside
: "${MILLRACE:=$CARGO_TARGET_DIR/release/millrace}" "${LINK_MBIT:=1600}" "${ROUNDS:=11}"
# shellcheck source=e2e/benchmarks/workspace.sh
source "$REPOSITORY/e2e/benchmarks/workspace.sh"

# start MOUNT ARGUMENT...: for the pool in the folder $state.
state=pool
start() {
    "$MILLRACE" "${@:2}" "$1" --state "$state" 2>>log &
    processes=($! "${processes[@]}")
    timeout 60 sh -c "until mountpoint -q $1; do sleep 0.2; done" || die "$(cat log)"
}

# rate OPERATION STREAMS MIB_EACH NAME: prints MiB/s.
rate() {
    sync && echo 3 >/proc/sys/vm/drop_caches
    seq -f "b/$4-%g" "$2" | ./worker "$1" "$2" $(($3 << 20)) 600 | awk -F '[ ,]' -v mib=$(($2 * $3)) '{ printf "%.0f\n", mib / $2 }'
}

stop_client() {
    kill "${processes[0]}" && wait "${processes[0]}"
    processes=("${processes[@]:1}")
}

# Replaces the client by one that has seen none of the files.
renew_client() {
    stop_client
    start b mount
}

median() { sort -n "$1" | awk '{ rates[NR] = $1 } END { print rates[int((NR + 1) / 2)] }'; }
percent() { awk "BEGIN { printf \"%.0f%%\", 100 * $1 / ($2) }"; }
peak() { awk '/VmHWM/ { printf "%.0f MiB", $2 / 1024 }' "/proc/$1/status"; }

start a local --mount
start b mount
for mib in 256 2048; do
    rate write-fsync 4 $mib "memory$mib" >/dev/null && rate read 4 $mib "memory$mib" >/dev/null
    echo "peak memory with four files of $mib MiB: client $(peak "${processes[0]}"), storage $(peak "${processes[1]}")"
done
rate write-fsync 500 6 many >/dev/null && rate read 500 6 many >/dev/null
echo "peak memory with 500 files of 6 MiB at once: client $(peak "${processes[0]}"), storage $(peak "${processes[1]}")"
rm b/memory2048-* b/many-*

tc qdisc add dev lo root tbf rate "${LINK_MBIT}mbit" burst 1mb latency 200ms
link="$LINK_MBIT * 1e6 / 8 / 1048576" written=$(rate write-fsync 1 1024 link)
for _ in 1 2 3; do renew_client; rate read 1 1024 link; done >link.rates
echo "one stream on a link of $LINK_MBIT Mbit/s: a write fills $(percent "$written * 1.5" "$link") with its parity, a read $(percent "$(median link.rates)" "$link")"
tc qdisc del dev lo root

# Two pools take turns, since the machine's speed drifts.
rate write-fsync 4 256 compared >/dev/null
state=degraded
stop_client
start c local --mount
start b mount
rate write-fsync 4 256 compared >/dev/null
rm -r degraded/drives/{1,4}
until [[ $("$MILLRACE" status --state degraded) == *"2 of 6"* ]]; do sleep 1; done
for _ in $(seq "$ROUNDS"); do
    for state in pool degraded; do renew_client; rate read 4 256 compared >>"$state.rates"; done
done
healthy=$(median pool.rates) degraded=$(median degraded.rates)
echo "four readers: $healthy MiB/s, and $degraded MiB/s with two of six drives lost, which is $(percent "$degraded" "$healthy")"

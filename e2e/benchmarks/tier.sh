#!/usr/bin/env bash
# `make bench-tier`: how long a checkpoint stalls its writer, with the pool behind a shaped link.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
((EUID == 0)) || die "shaping a link needs root"
[[ ${1:-} == inside ]] || exec unshare --net --mount "$0" inside
: "${MILLRACE:=$CARGO_TARGET_DIR/release/millrace}" "${LINK_MBIT:=800}" "${RANKS:=4}" "${MIB_EACH:=128}"
# shellcheck source=e2e/benchmarks/workspace.sh
source "$REPOSITORY/e2e/benchmarks/workspace.sh"
tc qdisc add dev lo root tbf rate "${LINK_MBIT}mbit" burst 1mb latency 200ms
mkdir plain
head -c "${MIB_EACH}M" /dev/urandom >random
for command in "local --mount pool" "mount --local-tier disk tier"; do
    read -ra words <<<"$command"
    "$MILLRACE" "${words[@]}" --state state 2>>log &
    processes=($! "${processes[@]}")
    timeout 60 sh -c "until mountpoint -q ${words[-1]}; do sleep 0.2; done" || die "$(cat log)"
done

# They take turns, and each begins on a quiet machine.
for round in {1..5}; do
    for place in plain tier pool; do
        "$MILLRACE" wait pool && sync && sleep 2
        seq -f "$place/$place-$round-%g" "$RANKS" | ./worker write-fsync "$RANKS" $((MIB_EACH << 20)) 600 | awk -F '[ ,]' '{ print $2 }' >>"$place.seconds"
    done
    # The tier bypasses the page cache, which alone can be much faster.
    "$MILLRACE" wait pool && sync && sleep 2
    began=$EPOCHREALTIME
    seq "$RANKS" | xargs -P "$RANKS" -I N dd if=random of="plain/direct-$round-N" bs=1M oflag=direct conv=fsync status=none
    awk "BEGIN { print $EPOCHREALTIME - $began }" >>direct.seconds
done
median() { sort -n "$1.seconds" | sed -n 3p; }
echo "$RANKS writers of $MIB_EACH MiB with fsync, and a link of $LINK_MBIT Mbit/s; median of five"
for place in plain direct tier pool; do
    awk "BEGIN { s = $(median $place); printf \"$place: %.2f s, %.2f times a plain folder's, %.2f times its direct I/O's\n\", s, s / $(median plain), s / $(median direct) }"
done

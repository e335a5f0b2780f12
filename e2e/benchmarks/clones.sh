#!/usr/bin/env bash
# `make bench-clones`: how long a clone pauses its source, by bytes and by files.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
: "${MILLRACE:=$CARGO_TARGET_DIR/release/millrace}"
work=$(mktemp -d /var/tmp/millrace-bench.XXXXXX)
cd "$work"
"$MILLRACE" local --state pool --mount a 2>log &
trap 'kill $! && wait; rm -rf --one-file-system "$work"' EXIT
timeout 60 sh -c 'until mountpoint -q a; do sleep 0.2; done' || die "$(cat log)"

# measure FILES BYTES_EACH: prints the median of five.
measure() {
    rm -rf a/*
    head -c $(($1 * $2)) /dev/zero | split --bytes="$2" --suffix-length=6 - a/
    sync && sleep 5
    for n in {1..5}; do "$MILLRACE" volume clone --state pool default "$1-$2-$n" | awk '{ print $(NF - 1) }'; done >pauses
    echo "$1 files of $(numfmt --to=iec-i "$2")B: $(sort -n pauses | sed -n 3p) ms"
}
measure 16 $((1 << 20))
measure 16 $((256 << 20))
measure 10000 100

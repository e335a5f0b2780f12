#!/usr/bin/env bash
# `make bench`: Millrace beside its peers, in one run. compare.py describes the variables that shape the run.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
export MILLRACE=${MILLRACE:-$CARGO_TARGET_DIR/release/millrace}
((EUID == 0)) || die "mounting the peers and dropping caches need root"
# A mount that another namespace has copied would outlive its unmounting here.
[[ ${1:-} == inside ]] || exec unshare --mount "$0" inside
"$REPOSITORY/scripts/install.sh" peers real-work
work=$(mktemp -d /var/tmp/millrace-bench.XXXXXX)

finish() {
    for state in "$work"/systems/*; do
        [[ ! -e $state/pids ]] || "$REPOSITORY/e2e/benchmarks/peers.sh" down "${state##*/}" "$state"
    done
    ! mountpoint -q "$work/inputs" || umount --lazy "$work/inputs"
    rm -rf --one-file-system "$work"
}
trap finish EXIT

# Tools and inputs are in memory, where dropping the kernel's caches does not reach them.
mkdir "$work"/{inputs,systems,spent}
mount -t tmpfs inputs "$work/inputs"
cc -O2 -o "$work/inputs/worker" "$REPOSITORY/e2e/benchmarks/worker.c"
python3 -B "$REPOSITORY/e2e/benchmarks/compare.py" "$work"

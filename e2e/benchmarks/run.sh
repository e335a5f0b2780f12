#!/usr/bin/env bash
# `make bench`: Millrace beside its peers, in one run. PEERS names fewer of them; QUICK=1 uses small sizes.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
cd "$REPOSITORY/e2e/benchmarks"
export MILLRACE=${MILLRACE:-$CARGO_TARGET_DIR/release/millrace} PYTHONDONTWRITEBYTECODE=1
read -ra names <<<"millrace ${PEERS-juicefs glusterfs moosefs seaweedfs local}"
((EUID == 0)) || die "mounting the peers and dropping caches need root"
../../scripts/install.sh peers
work=$(mktemp -d /var/tmp/millrace-bench.XXXXXX)

finish() {
    for name in "${names[@]}"; do
        [[ ! -e $work/$name/peer ]] || ./peers.sh down "$name" "$work/$name" "$work/mounts/$name"
    done
    rm -rf --one-file-system "$work"
}
trap finish EXIT

cc -O2 -o "$work/worker" worker.c
for name in "${names[@]}"; do
    ./peers.sh up "$name" "$work/$name" "$work/mounts/$name" >&2 || { tail "$work/$name"/logs/* >&2; exit 1; }
done
python3 compare.py ${QUICK:+--quick} --worker "$work/worker" --chart "$MILLRACE_CACHE/performance.svg" "${names[@]/#/$work/mounts/}"
log "the chart is in $MILLRACE_CACHE/performance.svg"

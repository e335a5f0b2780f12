#!/usr/bin/env bash
# `make bench-native`: the Python package beside the mount.
#
#   native.sh [ROW...]    reads, random or checkpoint; by default all of them
#
# SCRATCH=/dev/shm puts the drives in memory, so that the disk is not the limit.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
((EUID == 0)) || die "a network namespace needs root"
export MILLRACE=${MILLRACE:-$CARGO_TARGET_DIR/release/millrace}
"$REPOSITORY/scripts/install.sh" python package
work=$(mktemp -d "${SCRATCH:-/var/tmp}/millrace-bench.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
cd "$work"
# shellcheck disable=SC2016 # the inner shell expands it
PYTHONPATH=$MILLRACE_CACHE/package unshare --net --mount sh -c 'ip link set lo up && exec "$@"' - \
    "$MILLRACE_CACHE/conda/python/bin/python" -B "$REPOSITORY/e2e/benchmarks/native.py" "$@"

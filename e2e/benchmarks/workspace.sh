# shellcheck shell=bash
# For a benchmark that has namespaces of its own: a folder to work in, with the worker. At the end, it stops the
# `processes`, in order, and removes the folder.
work=$(mktemp -d /var/tmp/millrace-bench.XXXXXX) processes=()
finish() {
    for process in "${processes[@]}"; do kill "$process" && wait "$process"; done
    rm -rf --one-file-system "$work"
}
trap finish EXIT
cd "$work" || exit
cc -O2 -o worker "$REPOSITORY/e2e/benchmarks/worker.c"
ip link set lo up

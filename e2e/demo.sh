#!/usr/bin/env bash
# `make demo`: builds the image and runs flow.sh. KEEP=1 leaves the cluster running.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
cd "$REPOSITORY"
archive=$MILLRACE_CACHE/demo-image.tar
export CLUSTER_DIR=$MILLRACE_CACHE/demo

if [[ ${CONTEXT:-} ]]; then
    : "${IMAGE:?name an image that the cluster can pull; make image builds it}"
    scripts/install.sh client
else
    ((EUID == 0)) || die "the demo's cluster needs root: run sudo -E env PATH=\"\$PATH\" make demo"
    [[ ! ${DATA:-} || -d $DATA ]] || die "DATA must be a folder: $DATA"
    scripts/install.sh build image cluster
    # The tests' profile builds in a fraction of the release's time.
    cargo build --locked --package millrace
    install -D --strip "$CARGO_TARGET_DIR/debug/millrace" "$MILLRACE_CACHE/demo-binary/millrace"
    image/build.sh "${IMAGE:-localhost/millrace:0.1.0}" "$archive" "$MILLRACE_CACHE/demo-binary/millrace"
    e2e/flow.sh down
fi

finish() {
    if [[ ${KEEP:-0} == 0 ]]; then
        e2e/flow.sh down
    elif [[ ! ${CONTEXT:-} ]]; then
        echo "The cluster is still up. Use it: eval \"\$(CLUSTER_DIR=$CLUSTER_DIR e2e/testbed/cluster.sh env)\". Remove it: make demo-down"
    fi
}
trap finish EXIT
e2e/flow.sh up "$archive"
e2e/flow.sh install
e2e/flow.sh train
[[ ${CONTEXT:-} ]] || echo "All four nodes shared this machine's $(nproc) cores and one disk, and the build was the tests', so the rates say little about real hardware."

#!/usr/bin/env bash
# Runs test suites, installing what each needs, and ends with one count of them all.
#
#   test.sh SUITE...    unit, mount, libraries, rdma, old-kernel, kubernetes or chaos
#
# ONLY=word runs just the tests whose names have that word, and WHOLE=1 adds the long ones. A suite that this machine cannot run is
# announced and counted as skipped.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
cd "$REPOSITORY"
: "${ONLY:=}"
export MILLRACE=$MILLRACE_CACHE/test-binary/millrace CLUSTER_DIR=$MILLRACE_CACHE/test-cluster
# The cluster's tests that can run at the same time.
readonly ALONGSIDE='^kubernetes::(volumes|.*::alongside)::'
# Those that only repeat at length what a quicker test covers.
LONG='::(m1|o4|o6)_'
[[ ! ${WHOLE:-} ]] || LONG='^$'
EXCEPT='^$'
results=$(mktemp)
trap 'rm -f "$results"' EXIT

groups=()
for name; do
    case $name in
        kubernetes | chaos) ((EUID != 0)) || groups+=(image cluster) ;;
        mount | libraries) ((EUID != 0)) || groups+=("$name") ;;
        unit | rdma | old-kernel) groups+=("$name") ;;
        *) die "unknown suite: $name" ;;
    esac
done
scripts/install.sh build
scripts/install.sh "${groups[@]}" &
cargo build --workspace --all-targets --locked
wait $!
install -D --strip "$CARGO_TARGET_DIR/debug/millrace" "$MILLRACE"
ln -sf millrace "${MILLRACE%/*}/kubectl-millrace"
executables=$(cargo test --workspace --locked --no-run 2>&1 | tee >(cat >&2) | sed -n 's/^ *Executable .*(\(.*\))$/\1/p')
e2e=$(grep millrace_e2e- <<<"$executables")
transport=$(grep millrace_transport- <<<"$executables")

# [EXCEPT=PATTERN] names EXECUTABLE PATTERN
names() { "$1" --list | sed -n 's/: test$//p' | grep -E "$2" | grep -vE "$EXCEPT" | grep -F "$ONLY" || true; }

# run EXECUTABLE PATTERN THREADS [LAUNCHER...]
run() {
    local executable=$1 threads=$3 left=0 tests
    mapfile -t tests < <(names "$1" "$2")
    shift 3
    ((${#tests[@]})) || return 0
    "$@" "$executable" --include-ignored --exact --test-threads "$threads" "${tests[@]}" 2>&1 |
        while IFS= read -r line; do
            printf '%s\n' "$line"
            [[ $line != "test result:"* ]] || printf '%s\n' "$line" >>"$results"
            [[ $line != "thread '"*" panicked at "* ]] || left=4
            ((left-- <= 0)) || printf 'panic %s\n' "${line:0:500}" >>"$results"
        done
}

# needs_root SUITE PATTERN
needs_root() {
    ((EUID != 0)) || [[ ! -c /dev/fuse ]] || return 1
    log "SKIPPED: the $1 tests need root and /dev/fuse"
    echo "skipped $(names "$e2e" "$2" | wc -l)" >>"$results"
}

suite() {
    local executable status=0
    case $1 in
        unit)
            for executable in $executables; do
                [[ $executable != "$e2e" ]] || run "$e2e" '^docs::' 2 || status=1
                [[ $executable == "$e2e" ]] || run "$executable" '^([^rs]|r[^d]|rdma::ports|s[^u]|suite::(tcp|tls|auto_falls|calls))' 2 || status=1
            done
            ;;
        mount | libraries)
            ! needs_root "$1" "^$1::" || return 0
            # In a mount namespace of their own, so that a failure leaves no mount behind.
            run "$e2e" "^$1::" 2 unshare --mount
            ;;
        rdma)
            run "$transport" '^(suite::)?(rdma::([^p]|p[^o])|auto_chooses)' 1 env VM_DRIVES=0 e2e/testbed/vm.sh run --
            run "$e2e" '^rdma::' 1 env VM_DRIVES=4 VM_DRIVE_SIZE=320M VM_ENV=MILLRACE e2e/testbed/vm.sh run --
            ;;
        old-kernel)
            local pattern='^mount::(nodes::a|mappings::(mappings|no_way))'
            [[ ! ${WHOLE:-} ]] || pattern='^mount::(nodes|mappings|programs|sharing)::'
            run "$e2e" "$pattern" 1 env VM_KERNEL=linux-image-amd64 VM_DRIVES=0 VM_MEMORY=4G VM_TIMEOUT=5400 VM_ENV=MILLRACE e2e/testbed/vm.sh run --
            ;;
        kubernetes | chaos)
            local pattern='^kubernetes::([^c]|c[^h])'
            [[ $1 != chaos ]] || export RUST_TEST_NOCAPTURE=1 pattern='^kubernetes::chaos::'
            ! needs_root "$1" "$pattern" || return 0
            image/build.sh localhost/millrace:0.1.0 "$MILLRACE_CACHE/test-image.tar" "$MILLRACE"
            unset CONTEXT IMAGE DATA NAMESPACE STORAGE_CLUSTER
            e2e/flow.sh down
            [[ ${KEEP:-} ]] || trap 'e2e/flow.sh down' EXIT
            e2e/flow.sh up "$MILLRACE_CACHE/test-image.tar"
            e2e/flow.sh install
            EXCEPT="$ALONGSIDE|$LONG" run "$e2e" "$pattern" 1 || status=1
            [[ $1 == chaos ]] || run "$e2e" "$ALONGSIDE" 4 || status=1
            ;;
    esac
    return "$status"
}

timed_suite() {
    local began=$SECONDS status
    set +e
    (set -e; suite "$1")
    status=$?
    set -e
    ((status == 0)) || echo "broken $1" >>"$results"
    log "the $1 suite took $((SECONDS - began)) s"
}

# The cluster's tests mostly wait, so they run beside the others, and their lines are marked.
if (($# > 1)) && [[ " $* " == *" kubernetes "* && " $* " != *" chaos "* ]]; then
    # The VMs run alone: emulation on a busy machine is too slow for the timeouts of connections.
    for name; do [[ $name != rdma && $name != old-kernel ]] || timed_suite "$name"; done
    timed_suite kubernetes 2>&1 | sed -u 's/^/[kubernetes] /' &
    for name; do [[ $name =~ ^(kubernetes|rdma|old-kernel)$ ]] || timed_suite "$name"; done
    wait
else
    for name; do timed_suite "$name"; done
fi
mapfile -t broken < <(sed -n 's/^broken //p' "$results")
# Said again here, since the suites' output is long and interleaved.
((${#broken[@]} == 0)) || sed -n 's/^panic //p' "$results"
awk -v broken=${#broken[@]} '/^test result:/ { passed += $4; failed += $6 } /^skipped / { skipped += $2 }
    END { printf "total: %d passed, %d failed, %d skipped\n", passed, failed ? failed : broken, skipped }' "$results"
((${#broken[@]} == 0)) || die "failed: ${broken[*]}"

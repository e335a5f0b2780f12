#!/usr/bin/env bash
# `make bench-datasets`: imports, staging and warm reads, each beside the plain tool for the job, on one disk.
#
# FILES is how many small files (default 1000000), LARGE_GIB how many large ones of 1 GiB (default 2), and
# ROUNDS how often those are imported (default 3). The defaults need 40 GiB in BENCH_DIR.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
: "${FILES:=1000000}" "${LARGE_GIB:=2}" "${ROUNDS:=3}" "${BENCH_DIR:=/var/tmp}"
readonly MILLRACE=$CARGO_TARGET_DIR/release/millrace S3=$REPOSITORY/e2e/testbed/s3.sh S3_ADDRESS=127.77.0.1:9000 READS=9
((EUID == 0)) || die "run this as root, which is needed to drop the page cache"
((FILES >= 10000 && FILES % 10000 == 0)) || die "FILES must be a multiple of 10000"

work=$(mktemp -d "$BENCH_DIR/millrace-bench.XXXXXX") pool='' server=''
stop() { [[ ! $1 ]] || { kill "$1" && wait "$1"; } || true; }
trap 'stop "$pool"; stop "$server"; rm -rf --one-file-system "$work"' EXIT
cd "$work"

calculate() { awk "BEGIN { printf \"%.2f\", $1 }"; }
median() { printf '%s\n' "$@" | sort -g | sed -n "$((($# + 1) / 2))p"; }
cold() { sync && echo 3 >/proc/sys/vm/drop_caches; }
seconds() {
    local began=$EPOCHREALTIME
    "$@" >/dev/null
    calculate "$EPOCHREALTIME - $began"
}

new_pool() {
    stop "$pool"
    rm -rf state
    "$MILLRACE" local --state state --mount mount 2>pool.log &
    pool=$!
    until mountpoint -q mount; do kill -0 "$pool" && sleep 0.1; done
}

# stage SOURCE: sets tree, imported, staged and peak_mib.
stage() {
    echo "{apiVersion: storage.millrace.dev/v1alpha1, kind: Dataset, metadata: {name: d}, spec: {source: $1}}" >dataset.yaml
    tree=$(AWS_ACCESS_KEY_ID=millrace AWS_SECRET_ACCESS_KEY=millrace-test command time -o peak -f %M \
        "$MILLRACE" dataset stage --state state -f dataset.yaml 2>stage.log) || die "$(cat stage.log)"
    read -r imported staged < <(sed -n 's/.*imported in \(.*\) s, staged in \(.*\) s/\1 \2/p' stage.log)
    peak_mib=$(awk '/^VmHWM/ || FILENAME == "peak" { kib = $(NF > 1 ? 2 : 1); most = kib > most ? kib : most } END { print int(most / 1024) }' peak "/proc/$pool/status")
}

read_all() { tar -cf - -C "$1" . | cat; }

# compare_reads WHAT PLAIN: the staged tree and a plain folder take turns to go first.
compare_reads() {
    local ours=() theirs=() round folder order
    for ((round = 0; round < READS; round++)); do
        order=("$tree" "$2")
        ((round % 2 == 0)) || order=("$2" "$tree")
        for folder in "${order[@]}"; do
            cold
            if [[ $folder == "$tree" ]]; then ours+=("$(seconds read_all "$folder")"); else theirs+=("$(seconds read_all "$folder")"); fi
        done
    done
    echo "$1, cold reads: staged ${ours[*]} s, plain folder ${theirs[*]} s;" \
        "$(calculate "100 * $(median "${theirs[@]}") / $(median "${ours[@]}")")% of its speed (goal: 97% or more)"
}

small_files() {
    local count folder=0 copied total=()
    for count in $((FILES / 10)) "$FILES"; do
        for (( ; folder < count / 1000; folder++)); do
            mkdir -p "small/$folder"
            head -c $((1000 * 2048)) /dev/urandom | split -b 2048 -d -a 3 - "small/$folder/sample-"
        done
        new_pool && cold
        # Nothing is deleted in between: ext4 makes files slowly just after many were removed.
        copied=$(seconds cp -r small "copy-$count")
        ((count == FILES)) || echo "cp -r of $count files that are in memory took $(seconds cp -r small copy-again) s"
        cold
        stage '{directory: {path: small}}'
        total+=("$(calculate "$imported + $staged")")
        echo "$count files of 2 KiB: imported in $imported s and staged, with a sync, in $staged s; cp -r, cold too and with no sync, took $copied s"
        echo "  staging ran at $(calculate "$copied / $staged") times the speed of cp -r (goal: 1 or more); peak memory $peak_mib MiB (goal: under 512)"
        ((count == FILES)) || compare_reads "$count files of 2 KiB" "copy-$count"
        mv state/cache "cache-$count"
    done
    echo "ten times the files took $(calculate "${total[1]} / ${total[0]}") times as long (goal: about 10)"
}

large_files() {
    local number round ours=() theirs=() syncs=() durable=()
    "$S3" serve "$S3_ADDRESS" "$work/s3" &>s3.log &
    server=$!
    mkdir large
    for ((number = 0; number < LARGE_GIB; number++)); do head -c 1G /dev/urandom >"large/$number"; done
    "$S3" rclone "$S3_ADDRESS" copy large s3:bench
    for ((round = 0; round < ROUNDS; round++)); do
        rm -rf large && new_pool && cold
        theirs+=("$(seconds "$S3" rclone "$S3_ADDRESS" copy s3:bench large)") syncs+=("$(seconds sync)")
        durable+=("$(calculate "${theirs[round]} + ${syncs[round]}")")
        cold
        stage "{s3: {url: 's3://bench', endpoint: 'http://$S3_ADDRESS'}}"
        ours+=("$imported")
    done
    diff -r large "$tree"
    echo "$LARGE_GIB files of 1 GiB from S3: imported at 4+2 in ${ours[*]} s; rclone copy took ${theirs[*]} s and its sync ${syncs[*]} s"
    echo "  the import took $(calculate "$(median "${ours[@]}") / $(median "${theirs[@]}")") times as long as rclone, and" \
        "$(calculate "$(median "${ours[@]}") / $(median "${durable[@]}")") times as long as rclone and its sync (goal: 1.5 or less, for parity); peak memory $peak_mib MiB"
    compare_reads "$LARGE_GIB files of 1 GiB" large
}

echo "$(nproc) cores of$(sed -n 's/^model name\s*://p' /proc/cpuinfo | sed -n 1p), $(findmnt -no FSTYPE -T .), Linux $(uname -r)"
((LARGE_GIB == 0)) || large_files
small_files

#!/usr/bin/env bash
# `make bench-teams`: what a team with one stream keeps beside a team with 64, and what a second backup costs.
#
#   teams.sh [PART...]    sharing, backups, or by default both
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
((EUID == 0)) || die "shaping a link needs root"
[[ ${1:-} == inside ]] || exec unshare --net --mount "$0" inside "$@"
shift
: "${MILLRACE:=$CARGO_TARGET_DIR/release/millrace}" "${LINK_MBIT:=1600}" "${SECONDS_EACH:=10}"
: "${LOADS:=read write random create}" "${LINKS:=free shaped}"
# shellcheck source=e2e/benchmarks/workspace.sh
source "$REPOSITORY/e2e/benchmarks/workspace.sh"

# start MOUNT ARGUMENT...
start() {
    "$MILLRACE" "${@:2}" "$1" --state pool 2>>log &
    processes=($! "${processes[@]}")
    timeout 60 sh -c "until mountpoint -q $1; do sleep 0.2; done" || die "$(cat log)"
}

# create MOUNT STREAMS SECONDS: each stream makes empty files in a folder of its own.
create() {
    local folder
    folder=$(mktemp -d "$1/XXXXXX")
    seq -f "$folder/%g" 0 $(($2 - 1)) | xargs mkdir
    seq 0 400000 | awk -v folder="$folder" -v streams="$2" '{ print folder "/" $1 % streams "/" $1 }' |
        ./worker write "$2" 0 "$3" | jq '(.files_per_process | add) / .seconds'
}

# rate LOAD MOUNT STREAMS SECONDS [UNCOUNTED_SECONDS]: prints operations a second, of 1 MiB for `read` and `write`.
rate() {
    local options=(--name s --directory "$2" --numjobs "$3" --runtime "$4" --ramp_time "${5:-0}" --time_based --thread)
    options+=(--group_reporting --direct 1 --size $(($3 == 1 ? 1024 : 32))m --fallocate none --output-format json)
    case $1 in
        read) options+=(--rw read --bs 1m) ;;
        write) options+=(--rw write --bs 1m --fsync 16 --filename_format "written.\$jobnum") ;;
        random) options+=(--rw randread --bs 4k) ;;
        create)
            [[ -z ${5:-} ]] || create "$2" "$3" "$5" >/dev/null
            create "$2" "$3" "$4"
            return ;;
    esac
    fio "${options[@]}" | jq '.jobs[0] | .read.iops + .write.iops'
}

sharing() {
    local link load light_alone heavy_alone light
    start light mount --volume light
    start heavy mount --volume heavy
    rate read light 1 1 >/dev/null && rate read heavy 64 1 >/dev/null
    for link in $LINKS; do
        [[ $link == free ]] || tc qdisc add dev lo root tbf rate "${LINK_MBIT}mbit" burst 1mb latency 200ms
        for load in $LOADS; do
            sleep 3
            light_alone=$(rate "$load" light 1 "$SECONDS_EACH")
            heavy_alone=$(rate "$load" heavy 64 "$SECONDS_EACH")
            # The light team arrives last, and has forgotten by then how quick a quiet pool is.
            rate "$load" heavy 64 "$SECONDS_EACH" 6 >heavy.rate &
            sleep 6
            light=$(rate "$load" light 1 "$SECONDS_EACH")
            wait $!
            echo "$light_alone $light $heavy_alone $(<heavy.rate)" | awk -v name="$load, $link link" '{
                printf "%s: one stream has %.0f/s alone and keeps %.0f%%; ", name, $1, 100 * $2 / $1
                printf "64 have %.0f/s alone and keep %.0f%%\n", $3, 100 * $4 / $3 }'
        done
        [[ $link == free ]] || tc qdisc del dev lo root
    done
}

# back_up VOLUME SNAPSHOT: prints the bytes that were sent, and the seconds that it took.
back_up() {
    "$MILLRACE" volume snapshot --state pool "$1" "$2" >/dev/null
    local began=$EPOCHREALTIME sent
    sent=$("$MILLRACE" offsite send --state pool -o json "$2" "s3://backups/$1" | jq .sentBytes)
    awk "BEGIN { print $sent, $EPOCHREALTIME - $began }"
}

# Each volume has a GiB in one file and 10,000 files of 4 KiB, so many times over. The same 1% of a GiB's worth changes.
backups() {
    export AWS_ACCESS_KEY_ID=benchmark AWS_SECRET_ACCESS_KEY=benchmark AWS_ENDPOINT_URL=http://127.0.0.1:9000
    export MILLRACE_BACKUP_KEY=a-key-for-the-benchmark
    mkdir -p s3/backups
    MINIO_ROOT_USER=benchmark MINIO_ROOT_PASSWORD=benchmark MINIO_UPDATE=off MINIO_BROWSER=off \
        minio server --quiet --address 127.0.0.1:9000 s3 >>log 2>&1 &
    processes=($! "${processes[@]}")
    local times volume first second
    for times in 1 4; do
        volume=times-$times
        start "$volume" mount --volume "$volume"
        seq -f "$volume/large-%g" "$times" | ./worker write-fsync 1 $((1 << 30)) 600 >/dev/null
        seq -f "$volume/small-%g" $((times * 10000)) | ./worker write 16 4096 600 >/dev/null
        # Small files are moved into bundles once they have settled.
        sleep "${SETTLE_SECONDS:-60}"
        first=$(back_up "$volume" "first-$times")
        fio --name change --filename "$volume/large-1" --size 1g --io_size 10m --rw randwrite --bs 64k --end_fsync 1 >/dev/null
        for file in $(seq 100 100 10000); do head -c 4096 /dev/urandom >"$volume/small-$file"; done
        second=$(back_up "$volume" "second-$times")
        echo "$first $second" | awk -v times="$times" '{
            printf "%d GiB and %d files: the first backup sends %.0f MiB in %.1f s; ", times, times * 10001, $1 / 2^20, $2
            printf "the second sends %.1f MiB, which is %.2f%%, in %.2f s\n", $3 / 2^20, 100 * $3 / $1, $4 }'
    done
}

start default local --mount
(($#)) || set -- sharing backups
for part; do
    case $part in
        sharing) sharing ;;
        backups) backups ;;
        *) die "unknown part: $part" ;;
    esac
done

#!/usr/bin/env bash
# Runs Millrace or another distributed file system on one machine, to be measured.
#
#   peers.sh up   NAME STATE_DIR MOUNTPOINT
#   peers.sh down NAME STATE_DIR MOUNTPOINT
#
#   NAME            protection  when fsync returns (as traced with strace)
#   local           none        on disk; a plain directory, as the limit
#   millrace        coded 4+2   data and metadata are on disk
#   juicefs         coded 4+2   data and metadata are on disk
#   glusterfs       coded 4+2   data is on disk
#   moosefs         3 copies    metadata is on disk; data is synced just afterwards
#   seaweedfs       3 copies    nothing is synced, even with its fsync setting
#
# Every peer keeps file data in six folders, so that any two of the six
# may be lost. Metadata servers are not replicated (GlusterFS has none).
#
# A peer runs in a network namespace of its own that has only a loopback device
# and no route out. It shares the caller's mount namespace, so MOUNTPOINT is an
# ordinary mount.
#
# `up` needs a new or empty STATE_DIR. `down` keeps it, with its logs/; delete it
# when done. Needs root, `scripts/install.sh peers`, and MILLRACE to name the binary.

set -euo pipefail

# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/environment.sh"
readonly DISKS=(1 2 3 4 5 6)
# MooseFS and GlusterFS refuse servers on 127.0.0.0/8, so the namespace's loopback
# device also gets this address, from the range reserved for benchmarks (RFC 2544).
readonly ADDR=198.18.0.1
# The kernel's read-ahead for each FUSE mount. Every peer reads faster with more
# than the default of 128 KiB, above all through mmap.
readonly READ_AHEAD_KIB=4096

usage() { die "usage: peers.sh {up|down} NAME STATE_DIR MOUNTPOINT"; }

# ------------------------------------------------------------------- processes

# Prints a live process's start time, which tells it from a later one with its id.
start_time() {
    local stat fields
    { stat=$(<"/proc/$1/stat"); } 2>/dev/null || return 1
    read -ra fields <<<"${stat##*) }"
    [[ ${fields[0]} != Z ]] && echo "${fields[19]}"
}

# record PID: notes a process for `down` to end.
record() {
    local started
    if started=$(start_time "$1"); then echo "$1 $started" >>"$STATE/pids"; fi
}

# gone PID START_TIME
gone() { [[ $(start_time "$1") != "$2" ]]; }

# inside COMMAND...: runs a command in the peer's network namespace.
inside() { nsenter --net="/run/netns/$NETNS" "$@"; }

# spawn LOG_NAME COMMAND...: starts a server there, detached, and records it.
spawn() {
    local log=$STATE/logs/$1.log
    shift
    setsid nsenter --net="/run/netns/$NETNS" "$@" </dev/null >>"$log" 2>&1 3>&- &
    record $!
}

# within SECONDS COMMAND...: repeats a command until it succeeds or time is up.
within() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.2
    done
}

await() { within 60 "$@" || die "timed out waiting for: $*"; }
listening() { [[ -n $(inside ss -Hltn "sport = :$1") ]]; }
http_get() { inside curl -fs --noproxy '*' "$1"; }
mounted() { findmnt --mountpoint "$MOUNT" >/dev/null; }

# ----------------------------------------------------------------------- peers

up_local() {
    mkdir "$STATE/data"
    mount --bind "$STATE/data" "$MOUNT"
}

up_millrace() {
    rmdir "${DISKS[@]/#/disk}"
    spawn millrace "$MILLRACE" local --state "$STATE/pool" --mount "$MOUNT"
    await mounted
}

# Metadata in Redis, data in one MinIO server that codes it 4+2 over six drives.
up_juicefs() {
    local meta=redis://127.0.0.1:6379/1 s3=http://127.0.0.1:9000
    local user=benchmark password=benchmark

    mkdir "$STATE/redis"
    spawn redis redis-server --bind 127.0.0.1 --dir "$STATE/redis" --save '' \
        --appendonly yes --appendfsync always --maxmemory-policy noeviction
    # MINIO_CI_CD is MinIO's test mode, which allows drives on the root file system.
    spawn minio env MINIO_ROOT_USER=$user MINIO_ROOT_PASSWORD=$password \
        MINIO_STORAGE_CLASS_STANDARD=EC:2 MINIO_CI_CD=on \
        MINIO_SCANNER_SPEED=slowest MINIO_UPDATE=off MINIO_BROWSER=off \
        minio server --address 127.0.0.1:9000 --certs-dir "$STATE/certs" "$STATE/disk{1...6}"
    await listening 6379
    await http_get "$s3/minio/health/cluster"

    inside juicefs format --no-agent --storage minio --bucket "$s3/bench" \
        --access-key $user --secret-key $password --trash-days 0 "$meta" bench
    # No --writeback: with it, fsync would not wait for the object store.
    spawn mount juicefs mount --no-agent --no-usage-report --no-syslog --backup-meta 0 \
        --cache-size 0 --cache-dir "$STATE/cache" --buffer-size 1024 --max-fuse-io 1M \
        "$meta" "$MOUNT"
    await mounted
}

# moosefs_config DIR SETTING...: writes DIR/server.cfg.
moosefs_config() {
    local dir=$1
    shift
    mkdir "$dir"
    printf '%s\n' "WORKING_USER = root" "WORKING_GROUP = root" "DISABLE_OOM_KILLER = 0" \
        "DATA_PATH = $dir" "$@" >"$dir/server.cfg"
}

moosefs_has_all_disks() {
    (($(grep -c 'chunkserver register end' "$STATE/logs/master.log") >= 6))
}

# One master and six chunkservers, three copies of each chunk.
up_moosefs() {
    local master=$STATE/master i
    # ATIME_MODE 4 is "noatime"; HDD_TEST_SPEED 0 stops background scrubbing; mode 2 syncs each change.
    moosefs_config "$master" "EXPORTS_FILENAME = $master/exports.cfg" \
        "CHANGELOG_SAVE_MODE = 2" "ATIME_MODE = 4"
    echo "* / rw,alldirs,admin,maproot=0:0" >"$master/exports.cfg"
    cp /var/lib/mfs/metadata.mfs.empty "$master/metadata.mfs"
    spawn master mfsmaster -f -c "$master/server.cfg"
    await listening 9421

    for i in "${DISKS[@]}"; do
        local server=$STATE/chunkserver$i
        moosefs_config "$server" "MASTER_HOST = $ADDR" "CSSERV_LISTEN_PORT = $((9500 + i))" \
            "HDD_CONF_FILENAME = $server/hdd.cfg" "HDD_TEST_SPEED = 0" \
            "HDD_FSYNC_BEFORE_CLOSE = 1"
        echo "$STATE/disk$i" >"$server/hdd.cfg"
        spawn "chunkserver$i" mfschunkserver -f -c "$server/server.cfg"
    done

    spawn mount mfsmount -f -H "$ADDR" -o mfsallowoomkiller,mfsnoxattrs \
        -o mfswritecachesize=1024,mfsreadaheadsize=1024,mfsreadaheadleng=2097152 "$MOUNT"
    await mounted
    await moosefs_has_all_disks
    inside mfssetgoal 3 "$MOUNT"
    inside mfssettrashtime 0 "$MOUNT"
}

gluster_cli() {
    inside gluster --mode=script --glusterd-sock="$STATE/glusterd.sock" \
        --log-file="$STATE/logs/cli.log" "$@"
}

# glusterd starts the bricks and the self-heal daemon, which leave pid files.
gluster_record_daemons() {
    local file
    while read -r file; do record "$(<"$file")"; done < <(find "$STATE/run" -name '*.pid')
}

# One dispersed volume of six bricks, coded 4+2.
up_glusterfs() {
    local bricks=() i setting started=true
    mkdir "$STATE/glusterd" "$STATE/run"
    cp -r /var/lib/glusterd/groups "$STATE/glusterd/"
    cat >"$STATE/glusterd.vol" <<END
volume management
    type mgmt/glusterd
    option working-directory $STATE/glusterd
    option run-directory $STATE/run
    option glusterd-sockfile $STATE/glusterd.sock
    option transport-type socket
    option transport.address-family inet
end-volume
END
    spawn glusterd glusterd --no-daemon -f "$STATE/glusterd.vol" -l "$STATE/logs/glusterd.log"
    await listening 24007
    await gluster_cli volume list

    for i in "${DISKS[@]}"; do bricks+=("$ADDR:$STATE/disk$i"); done
    # "force" accepts bricks that share a host and the root file system.
    gluster_cli volume create bench disperse 6 redundancy 2 "${bricks[@]}" force
    local settings=(
        # The administrator guide's tuning for small files and directory listings.
        # Its "group nl-cache" is left out: with it, version 10.3 answers ENOENT for
        # paths that exist once the kernel's caches have been dropped.
        "group metadata-cache" "performance.qr-cache-timeout 600"
        "performance.readdir-ahead on" "performance.client-io-threads on"
        # Larger writes to the bricks, which double the speed of big files.
        "performance.write-behind-window-size 16MB" "performance.aggregate-size 4MB"
    )
    for setting in "${settings[@]}"; do
        gluster_cli volume set bench "${setting% *}" "${setting#* }"
    done
    gluster_cli volume start bench || started=false
    sleep 2  # the self-heal daemon starts after the command returns
    gluster_record_daemons
    $started || die "the volume did not start"

    spawn mount glusterfs --no-daemon --log-file="$STATE/logs/mount.log" \
        --volfile-server="$ADDR" --volfile-id=bench "$MOUNT"
    await mounted
}

seaweedfs_has_all_disks() {
    (($(http_get http://127.0.0.1:9333/dir/status | grep -o '"Url"' | wc -l) == 6))
}

# One master, six volume servers, three copies; a filer with its default LevelDB store.
up_seaweedfs() {
    local master=127.0.0.1:9333 i
    mkdir "$STATE/master" "$STATE/filer" "$STATE/cache"

    # A garbage threshold of 1 keeps compaction from starting during a measurement.
    spawn master weed master -ip=127.0.0.1 -mdir="$STATE/master" -peers=none \
        -defaultReplication=002 -garbageThreshold=1 -telemetry=false
    await listening 9333
    for i in "${DISKS[@]}"; do
        spawn "volume$i" weed volume -ip=127.0.0.1 -port=$((8080 + i)) \
            -master=$master -dir="$STATE/disk$i" -max=16 -preStopSeconds=0
    done
    await seaweedfs_has_all_disks
    # A new master creates no volumes for about 15 s, and writes fail with EIO
    # meanwhile. Then create enough of them to spread writes over all the servers.
    sleep 16
    http_get "http://$master/vol/grow?count=12&replication=002"
    spawn filer weed filer -ip=127.0.0.1 -master=$master \
        -defaultStoreDir="$STATE/filer" -localSocket="$STATE/filer.sock"
    await listening 18888
    inside weed shell -master=$master -filer=127.0.0.1:8888 \
        <<<"fs.configure -locationPrefix=/ -replication=002 -fsync -apply"

    spawn mount weed mount -filer=127.0.0.1:8888 -dir="$MOUNT" -replication=002 \
        -cacheDir="$STATE/cache" -cacheCapacityMB=0 -disableXAttr -localSocket="$STATE/mount.sock"
    await mounted
}

# ----------------------------------------------------------------- up and down

up() {
    [[ -z $(ls -A "$STATE" 2>/dev/null) ]] || die "$STATE is not empty"
    ! mounted || die "$MOUNT is already a mount point"
    mkdir -p "$STATE/logs" "$MOUNT"
    printf '%s\n' "$NAME $MOUNT" >"$STATE/peer"
    : >"$STATE/pids"
    cd "$STATE"
    export HOME=$STATE TMPDIR=$STATE  # keeps the peers' stray files here
    exec 3>&2  # the trap may run while standard error goes to the log
    trap 'exec 2>&3; echo "peers.sh: $NAME failed to start; see $STATE/logs" >&2; down' EXIT

    if [[ $NAME != local ]]; then
        mkdir "${DISKS[@]/#/disk}"
        ip netns add "$NETNS"
        ip -n "$NETNS" link set lo up
        ip -n "$NETNS" address add "$ADDR/32" dev lo
    fi
    "up_$NAME" >"$STATE/logs/setup.log" 2>&1
    if [[ $NAME != local ]]; then
        echo "$READ_AHEAD_KIB" >"/sys/class/bdi/$(mountpoint -d "$MOUNT")/read_ahead_kb"
    fi

    # Up means that a file can be stored.
    timeout 60 dd if=/dev/urandom of="$MOUNT/.probe" bs=64k count=1 conv=fsync status=none
    rm "$MOUNT/.probe"
    trap - EXIT
    echo "$NAME is mounted at $MOUNT"
}

down() {
    [[ -f $STATE/peer && $(<"$STATE/peer") == "$NAME $MOUNT" ]] ||
        die "$STATE is not the state of a $NAME at $MOUNT"
    [[ -f $STATE/pids ]] || return 0  # already down
    if mounted; then umount "$MOUNT" || umount --lazy "$MOUNT"; fi

    # Last started, first ended. Each recorded process leads a process group, which
    # also holds any worker that it forked.
    local pid started
    while read -r pid started; do
        gone "$pid" "$started" && continue
        kill -TERM -- "-$pid" 2>/dev/null || kill -TERM "$pid" 2>/dev/null || true
        within 10 gone "$pid" "$started" && continue
        kill -KILL -- "-$pid" 2>/dev/null || kill -KILL "$pid" 2>/dev/null || true
        within 10 gone "$pid" "$started" || die "process $pid did not end"
    done < <(tac "$STATE/pids")

    if [[ -e /run/netns/$NETNS ]]; then
        within 5 namespace_empty ||
            die "left running, since not recorded: $(ip netns pids "$NETNS" | xargs)"
        ip netns delete "$NETNS"
    fi
    rm "$STATE/pids"
}

namespace_empty() { [[ -z $(ip netns pids "$NETNS") ]]; }

((EUID == 0)) || die "must be run as root"
case ${1:-}:$# in
up:4 | down:4)
    NAME=$2 STATE=$(realpath -m "$3") MOUNT=$(realpath -m "$4")
    declare -F "up_$NAME" >/dev/null || die "unknown peer: $NAME"
    NETNS=peer-$NAME-$(cksum <<<"$STATE" | cut -d' ' -f1)
    "$1"
    ;;
*)
    usage
    ;;
esac

#!/usr/bin/env bash
# Runs Millrace or another distributed file system on one machine, with two clients, to be measured.
#
#   peers.sh up      NAME STATE_DIR    starts it, and mounts its clients at STATE_DIR/a and STATE_DIR/b
#   peers.sh remount NAME STATE_DIR    replaces the client at STATE_DIR/a with a new one, which has cached nothing
#   peers.sh metrics NAME STATE_DIR    prints the metrics of Millrace's storage daemon and clients
#   peers.sh down    NAME STATE_DIR    kills it
#
#   NAME        protection  when fsync returns
#   local       none        on disk; a plain directory, as the limit
#   etcd        coded 4+2   data and metadata are on disk; Millrace on one etcd member
#   relaxed     coded 4+2   the same, in a volume of the relaxed class
#   embedded    coded 4+2   data and metadata are on disk; Millrace on its embedded engine
#   cephfs      coded 4+2   data and metadata are on disk (by its design; the other peers were traced with strace)
#   juicefs     coded 4+2   data and metadata are on disk
#   glusterfs   coded 4+2   data is on disk
#   moosefs     3 copies    metadata is on disk; data is synced just afterwards
#   seaweedfs   3 copies    nothing is synced, even with its fsync setting
#
# Every system keeps file data on six drives, which are folders or files, so that any two of the six may be lost.
# CephFS keeps three copies of its metadata on those drives. The others' metadata servers are not replicated
# (GlusterFS has none).
#
# A system runs in a network namespace of its own that has only a loopback device and no route out. It shares the
# caller's mount namespace, so its mounts are ordinary ones. Each client is a process of its own.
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
# The kernel's read-ahead for each peer's mounts. Every peer reads faster with more
# than the default of 128 KiB, above all through mmap. Millrace sets its own.
readonly READ_AHEAD_KIB=4096

usage() { die "usage: peers.sh {up|remount|metrics|down} NAME STATE_DIR"; }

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
        sleep 0.05
    done
}

await() { within 60 "$@" || die "timed out waiting for: $*"; }
listening() { [[ -n $(inside ss -Hltn "sport = :$1") ]]; }
http_get() { inside curl -fs --noproxy '*' "$1"; }
is_millrace() { [[ $NAME =~ ^(etcd|relaxed|embedded)$ ]]; }
mounted() { findmnt --nocanonicalize --mountpoint "$STATE/$1" >/dev/null; }

# --------------------------------------------------------------------- systems
# up_NAME starts a system's servers. client_NAME a|b starts one client. tune_NAME, if there is one, runs once both have mounted.

up_local() { mkdir "$STATE/data"; }
client_local() { mount --bind "$STATE/data" "$STATE/$1"; }

# The storage daemon and the etcd member are started by the commands that their pods run.
up_etcd() {
    spawn storage env DRIVES=6 PROTECTION=4+2 "$REPOSITORY/e2e/testbed/node.sh" etcd 127.0.0.1
    ln -s ../engine.log "$STATE/logs/etcd.log"
    await http_get http://127.0.0.1:7402/readyz
    await inside "$MILLRACE" volume create bench --state "$STATE/state" "$@"
}

up_relaxed() {
    "$MILLRACE" volume create --help | grep -e --durability || die "$MILLRACE has no relaxed class"
    up_etcd --durability relaxed
}

# The pool's own mount is of another volume, and stays idle.
up_embedded() {
    spawn storage "$MILLRACE" local --state "$STATE/state" --mount "$STATE/own" --metrics-address 127.0.0.1:7402
    await mounted own
}

declare -rA METRICS_PORTS=([a]=7411 [b]=7412)
client_etcd() {
    spawn "$1" "$MILLRACE" mount --state "$STATE/state" --volume bench --metrics-address "127.0.0.1:${METRICS_PORTS[$1]}" "$STATE/$1"
}
client_relaxed() { client_etcd "$1"; }
client_embedded() { client_etcd "$1"; }

ceph_cli() { inside ceph --conf "$STATE/ceph.conf" "$@"; }
ceph_has_all_disks() { [[ $(ceph_cli osd stat) == *"6 up"* ]]; }

# One monitor, one MDS and six BlueStore OSDs. As in Rook, a replicated pool is the file system's first data pool, and
# the root's layout sends all file data to the coded one.
up_cephfs() {
    local conf=(--conf "$STATE/ceph.conf") uuid=00000000-0000-0000-0000-00000000000 formatting=() fsid i
    fsid=$(</proc/sys/kernel/random/uuid)
    mkdir "$STATE/run" "$STATE/mds"
    cat >"$STATE/ceph.conf" <<END
[global]
fsid = $fsid
mon_host = v2:$ADDR:3300
public_addr = $ADDR
run_dir = $STATE/run
crash_dir = $STATE/logs
log_file = $STATE/logs/ceph-\$name.log
mon_cluster_log_file = $STATE/logs/ceph.log
mon_data = $STATE/mon
mon_data_avail_crit = 1
mds_data = $STATE/mds
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
ms_mon_client_mode = crc
# Each OSD is a failure domain.
osd_crush_chooseleaf_type = 0
osd_pool_default_size = 3
osd_pool_default_pg_autoscale_mode = off
# It shortens the start, which is many changes of the maps.
paxos_propose_interval = 0.05
[osd]
bluestore_block_size = 16G
# A virtual disk may claim to rotate.
bluestore_debug_enforce_settings = ssd
# Dropping the kernel's caches would not empty the OSDs' own caches of data.
bluestore_default_buffered_read = false
osd_memory_target = 2G
osd_scrub_load_threshold = 0
END
    for i in "${DISKS[@]}"; do printf '[osd.%d]\nosd_data = %s\n' $((i - 1)) "$STATE/disk$i"; done >>"$STATE/ceph.conf"

    monmaptool --create --fsid "$fsid" --addv one "[v2:$ADDR:3300]" "$STATE/monmap"
    inside ceph-mon "${conf[@]}" --id one --mkfs --monmap "$STATE/monmap"
    spawn mon ceph-mon "${conf[@]}" --id one --foreground
    await listening 3300

    # One run of the command takes them all, since each run is slow to start.
    ceph_cli <<END
$(printf "osd new $uuid%d\n" "${DISKS[@]}")
osd erasure-code-profile set coded k=4 m=2 crush-failure-domain=osd
END
    for i in "${DISKS[@]}"; do
        inside ceph-osd "${conf[@]}" --id $((i - 1)) --mkfs --no-mon-config --osd-uuid "$uuid$i" &
        formatting+=($!)
    done
    wait "${formatting[@]}"
    for i in "${DISKS[@]}"; do spawn "osd$i" ceph-osd "${conf[@]}" --id $((i - 1)) --foreground; done
    await ceph_has_all_disks
    ceph_cli <<END
osd pool create metadata 16
osd pool create first 8
osd pool create data 32 32 erasure coded
osd pool set data allow_ec_overwrites true
fs new bench metadata first
fs add_data_pool bench data
END
    # Commands that are given that way fail without an exit status.
    ceph_cli osd pool ls detail | grep "'data' erasure profile coded size 6 " || die "the coded pool was not made"
    spawn mds ceph-mds "${conf[@]}" --id one --foreground
    await ceph_is_active
}

ceph_is_active() { [[ $(ceph_cli mds stat) == *up:active* ]]; }
client_cephfs() { spawn "$1" ceph-fuse --conf "$STATE/ceph.conf" --admin-socket "$STATE/run/$1.asok" -f "$STATE/$1"; }
tune_cephfs() { python3 -c 'import os, sys; os.setxattr(sys.argv[1], "ceph.dir.layout.pool", b"data")' "$STATE/a"; }

readonly JUICEFS_METADATA=redis://127.0.0.1:6379/1

# Metadata in Redis, data in one MinIO server that codes it 4+2 over six drives.
up_juicefs() {
    local s3=http://127.0.0.1:9000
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
        --access-key $user --secret-key $password --trash-days 0 "$JUICEFS_METADATA" bench
}

# No --writeback: with it, fsync would not wait for the object store.
client_juicefs() {
    spawn "$1" juicefs mount --no-agent --no-usage-report --no-syslog --backup-meta 0 \
        --cache-size 0 --cache-dir "$STATE/cache-$1" --buffer-size 1024 --max-fuse-io 1M \
        "$JUICEFS_METADATA" "$STATE/$1"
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
    await moosefs_has_all_disks
}

client_moosefs() {
    spawn "$1" mfsmount -f -H "$ADDR" -o mfsallowoomkiller,mfsnoxattrs \
        -o mfswritecachesize=1024,mfsreadaheadsize=1024,mfsreadaheadleng=2097152 "$STATE/$1"
}

tune_moosefs() {
    inside mfssetgoal 3 "$STATE/a"
    inside mfssettrashtime 0 "$STATE/a"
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
        # With it on, the other client can go on reading a closed file as short.
        "performance.flush-behind off"
    )
    for setting in "${settings[@]}"; do
        gluster_cli volume set bench "${setting% *}" "${setting#* }"
    done
    gluster_cli volume start bench || started=false
    sleep 2  # the self-heal daemon starts after the command returns
    gluster_record_daemons
    $started || die "the volume did not start"
}

client_glusterfs() {
    spawn "$1" glusterfs --no-daemon --log-file="$STATE/logs/$1.log" \
        --volfile-server="$ADDR" --volfile-id=bench "$STATE/$1"
}

seaweedfs_has_all_disks() {
    (($(http_get http://127.0.0.1:9333/dir/status | grep -o '"Url"' | wc -l) == 6))
}

# One master, six volume servers, three copies; a filer with its default LevelDB store.
up_seaweedfs() {
    local master=127.0.0.1:9333 i
    mkdir "$STATE/master" "$STATE/filer" "$STATE"/cache-{a,b}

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
}

client_seaweedfs() {
    spawn "$1" weed mount -filer=127.0.0.1:8888 -dir="$STATE/$1" -replication=002 \
        -cacheDir="$STATE/cache-$1" -cacheCapacityMB=0 -disableXAttr -localSocket="$STATE/$1.sock"
}

# -------------------------------------------------------------------- commands

# start_client a|b
start_client() {
    "client_$NAME" "$1"
    await mounted "$1"
    [[ $NAME != local ]] || return 0
    tail -n 1 "$STATE/pids" >"$STATE/$1.pid"
    # A client that has answered has also finished its own setting of the read-ahead.
    stat --file-system "$STATE/$1" >/dev/null
    is_millrace || echo "$READ_AHEAD_KIB" >"/sys/class/bdi/$(mountpoint -d "$STATE/$1")/read_ahead_kb"
}

# end PID START_TIME: each recorded process leads a process group, which also holds any worker that it forked.
end() {
    ! gone "$@" || return 0
    kill -KILL -- "-$1" 2>/dev/null || kill -KILL "$1" 2>/dev/null || true
    within 20 gone "$@" || die "process $1 did not end"
}

up() {
    [[ -z $(ls -A "$STATE" 2>/dev/null) ]] || die "$STATE is not empty"
    mkdir -p "$STATE"/{logs,a,b}
    echo "$NAME" >"$STATE/peer"
    : >"$STATE/pids"
    cd "$STATE"
    exec 3>&2  # the trap may run while standard error goes to the log
    trap 'exec 2>&3; echo "$NAME failed to start: $(tail -n 1 "$STATE/logs/setup.log")" >&2; down' EXIT

    if [[ $NAME != local ]]; then
        mkdir "${DISKS[@]/#/disk}"
        ip netns add "$NETNS"
        ip -n "$NETNS" link set lo up
        ip -n "$NETNS" address add "$ADDR/32" dev lo
    fi
    {
        "up_$NAME"
        start_client a
        start_client b
        if declare -F "tune_$NAME" >/dev/null; then "tune_$NAME"; fi
        # Up means that one client can read what the other has stored.
        timeout 60 dd if=/dev/urandom of=a/.probe bs=64k count=1 conv=fsync status=none
        await cmp a/.probe b/.probe
    } >"$STATE/logs/setup.log" 2>&1
    trap - EXIT
}

remount() {
    local pid started
    within 10 umount "$STATE/a" 2>/dev/null || die "$STATE/a is still in use"
    if [[ $NAME != local ]]; then
        read -r pid started <"$STATE/a.pid"
        within 15 gone "$pid" "$started" || end "$pid" "$started"
    fi
    start_client a
}

metrics() {
    local token
    token=$(cat "$STATE/state/metrics-token" 2>/dev/null) || true
    inside curl -fsS --fail-early --noproxy '*' --header "Authorization: Bearer $token" \
        http://127.0.0.1:{7402,"${METRICS_PORTS[a]}","${METRICS_PORTS[b]}"}/metrics
}

# Nothing is kept, so nothing is stopped gently, and a system that hangs goes down as fast as any.
down() {
    [[ -f $STATE/pids ]] || return 0  # already down
    local pid started client
    while read -r pid started; do end "$pid" "$started"; done < <(tac "$STATE/pids")
    for client in a b own; do
        if mounted $client; then umount --no-canonicalize --lazy "$STATE/$client"; fi
    done

    if [[ -e /run/netns/$NETNS ]]; then
        within 5 namespace_empty ||
            die "left running, since not recorded: $(ip netns pids "$NETNS" | xargs)"
        ip netns delete "$NETNS"
    fi
    rm "$STATE/pids"
}

namespace_empty() { [[ -z $(ip netns pids "$NETNS") ]]; }

((EUID == 0)) || die "must be run as root"
[[ $# == 3 && $1 =~ ^(up|remount|metrics|down)$ ]] || usage
NAME=$2 STATE=$(realpath -m "$3")
declare -F "up_$NAME" >/dev/null || die "unknown system: $NAME"
[[ $1 == up || $(cat "$STATE/peer" 2>/dev/null) == "$NAME" ]] || die "$STATE is not the state of $NAME"
NETNS=peer-$NAME-$(cksum <<<"$STATE" | cut -d' ' -f1)
export HOME=$STATE TMPDIR=$STATE  # keeps the systems' stray files here
"$1"

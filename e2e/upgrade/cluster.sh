# shellcheck shell=bash
# Looking at the cluster and its pods. Part of upgrade.sh.

cluster() { e2e/testbed/cluster.sh "$@"; }
kubectl() { "$CLUSTER_DIR/live/bin/kubectl" "$@"; }
helm() { "$CLUSTER_DIR/live/bin/helm" "$@"; }
system() { kubectl --namespace millrace-system "$@"; }
here() { kubectl --namespace upgrade "$@"; }
s3() { cluster run e2e/testbed/s3.sh rclone "$S3_ADDRESS" "$@"; }

# eventually WHAT CMD...: the limit is there to end a hang, and is far above what a busy machine takes.
eventually() {
    local deadline=$((SECONDS + 600)) what=$1
    shift
    until "$@" &>"$WORK/last-try"; do
        ((SECONDS < deadline)) || die "timed out waiting until $what"$'\n'"$(tail "$WORK/last-try")"
        sleep 3
    done
}

explain() {
    local pod
    kubectl get msc,mds --all-namespaces -o yaml | grep -E '^ +(name|reason|message):' || true
    kubectl get pods --all-namespaces -o wide || true
    for pod in $(pods storage) $(pods etcd); do system logs --prefix --tail=5 "$pod" || true; done
} >&2

# pods COMPONENT [JSONPATH]: a line for each pod, by default its name.
pods() {
    local fields=${2:-'{.metadata.name}'}
    system get pods --selector "app.kubernetes.io/component=$1" -o jsonpath="{range .items[*]}$fields{'\n'}{end}"
}

# Runs `millrace` in a storage pod.
administer() { system exec "$(pods storage | sed -n 1p)" -- millrace "$@"; }

readiness() { pods "$1" '{.status.containerStatuses[0].ready}' | sort -u; }
all_ready() { [[ $(readiness "$1") == true ]]; }
none_ready() { [[ $(readiness "$1") == false ]]; }

# runs COMPONENT IMAGE: all of its pods exist, with that image.
runs() {
    local count=4
    [[ $1 == storage ]] || count=3
    [[ $(pods "$1" '{.spec.containers[0].image}' | grep -cxF "$2") == "$count" ]]
}

templates_have() {
    [[ $(system get daemonsets,deployments -o jsonpath='{range .items[*]}{.spec.template.spec.containers[0].image}{"\n"}{end}' | sort -u) == "$1" ]]
}

# Every pod of Millrace is there, has this image, is ready, and is not being deleted.
settled_on() {
    local pod='{.spec.containers[0].image} {.status.containerStatuses[0].ready}{.metadata.deletionTimestamp}'
    [[ $(system get pods -o jsonpath="{range .items[*]}$pod{'\n'}{end}" | sort -u) == "$1 true" ]] &&
        system get daemonsets -o jsonpath='{range .items[*]}{.status.desiredNumberScheduled} {.status.numberReady}{"\n"}{end}' |
        awk '$1 != $2 { exit 1 }' && templates_have "$1"
}

is_healthy() { kubectl wait --for=condition=Healthy --timeout=0 msc/fast; }

# The release has no token, and asks for none.
metrics() {
    local token
    token=$(system get secret/millrace-metrics --ignore-not-found -o go-template='{{.data.token | base64decode}}')
    cluster on control busybox wget -qO- --header "Authorization: Bearer ${token:-none}" "http://$1/metrics"
}

member_metrics() {
    local address
    for address in $(pods etcd '{.status.podIP}:{.spec.containers[0].ports[?(@.name=="metrics")].containerPort}'); do
        metrics "$address"
    done
}

member_ids() { member_metrics | grep '^etcd_server_id{' | sort; }

# All three members run this version, and have agreed to use its series.
members_run() {
    [[ $(member_metrics | grep -cxF -e "etcd_server_version{server_version=\"$1\"} 1" \
        -e "etcd_cluster_version{cluster_version=\"${1%.*}\"} 1") == 6 ]]
}

# The digest of every file on every drive. A second mount of a device shares the first one's view, if there is one.
drive_files() {
    local node
    for node in node-{1..4}; do
        cluster on "$node" unshare --mount sh -ec 'mount /dev/nvme0n1 /mnt; find /mnt -type f -exec sha256sum {} +' |
            sed "s/^/$node /"
    done | sort
}

#!/usr/bin/env bash
# Backs a claim up, destroys the cluster and its drives, and restores every byte and attribute into a new cluster.
#
#   disaster.sh ARCHIVE    ARCHIVE has the image
#
# The S3 server is on the cluster's network, so its objects are carried from one cluster's server to the next.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
cd "$REPOSITORY"
export CLUSTER_DIR=$MILLRACE_CACHE/disaster-cluster DATA=$REPOSITORY/docs
unset CONTEXT IMAGE NAMESPACE STORAGE_CLUSTER KUBECONFIG
readonly ARCHIVE=$1 API=storage.millrace.dev
kept=$(mktemp -d "$MILLRACE_CACHE/disaster.XXXXXX")
trap 'rm -rf "$kept"; [[ ${KEEP:-} ]] || e2e/flow.sh down' EXIT

kubectl() { "$CLUSTER_DIR/live/bin/kubectl" --namespace team "$@"; }
s3() { e2e/testbed/cluster.sh run e2e/testbed/s3.sh rclone "$(e2e/testbed/cluster.sh address 9000)" "$@"; }
bucket() { echo "{url: 's3://safe/team', endpoint: 'http://$(e2e/testbed/cluster.sh address 9000)', secretName: backup}"; }

new_site() {
    e2e/flow.sh down
    e2e/flow.sh up "$ARCHIVE"
    e2e/flow.sh install
    e2e/flow.sh tenant team baseline
    kubectl create secret generic backup --from-literal=MILLRACE_BACKUP_KEY=a-key-of-some-length \
        --from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test
    s3 mkdir s3:safe
}

# mount_claim [FIELD]: makes a claim, with a further field of its spec, and a pod on node 2 that has it.
mount_claim() {
    kubectl apply -f - <<EOF
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: v},
 spec: {storageClassName: fast, accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}, ${1:-}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: main}, spec: {
  nodeSelector: {kubernetes.io/hostname: node-2},
  volumes: [{name: v, persistentVolumeClaim: {claimName: v}}],
  containers: [{name: main, image: "busybox:1", command: [sleep, "3600"], volumeMounts: [{name: v, mountPath: /v}],
    resources: {requests: {cpu: 0, memory: 0}, limits: {cpu: 1, memory: 1Gi}}}]}}
EOF
    kubectl wait --for=condition=Ready --timeout=300s pod/main
}

# tree make|describe: in the pod's volume.
tree() {
    local pod volume
    pod=$(kubectl get pod/main -o jsonpath='{.metadata.uid}')
    volume=$(kubectl get pvc/v -o jsonpath='{.spec.volumeName}')
    e2e/testbed/cluster.sh on node-2 bash -s "$1" "/var/lib/kubelet/pods/$pod/volumes/kubernetes.io~csi/$volume/mount" \
        <e2e/programs/tree.sh
}

new_site
mount_claim
tree make
tree describe >"$kept/before"
kubectl apply -f - <<<"{apiVersion: $API/v1alpha1, kind: Backup, metadata: {name: nightly},
    spec: {claimName: v, interval: 24h, keep: 1, bucket: $(bucket)}}"
kubectl wait --for=condition=Ready --timeout=300s backup/nightly
s3 copy s3:safe "$kept/objects"

new_site
s3 copy "$kept/objects" s3:safe
kubectl apply -f - <<<"{apiVersion: $API/v1alpha1, kind: Restore, metadata: {name: latest}, spec: {bucket: $(bucket)}}"
mount_claim "dataSourceRef: {apiGroup: $API, kind: Restore, name: latest}"
tree describe | diff --text "$kept/before" - || die "the restored volume differs from the one that was lost"
log "the new cluster has what the lost one had: $(wc -l <"$kept/before") lines of names, digests and attributes agree"

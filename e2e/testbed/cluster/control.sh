# shellcheck shell=bash
# The control plane's machine. Part of cluster.sh.

start_control() {
    local n family range
    start_machine control
    on control ip link add fabric address 02:00:00:00:00:01 type bridge
    on control ip link set fabric up
    on control sysctl -q net.bridge.bridge-nf-call-ip{,6}tables=0
    for family in "${FAMILIES[@]}"; do
        range=$(machine_range "$family")
        on control ip address add "$(control_ip "$family")/${range#*/}" dev fabric
        for n in $(seq "$(node_count)"); do
            on control ip route add "$(node_pod_range "$family" "$n")" via "$(node_ip "$family" "$n")"
        done
    done
    on control nft -f - <<'EOF'
table bridge faults {
    set cut { type ifname; }
    chain from_node { type filter hook prerouting priority 0; iifname @cut drop; }
    chain to_node { type filter hook postrouting priority 0; oifname @cut drop; }
}
EOF

    # etcd's data is in memory: a busy disk cannot stall the API.
    daemon control etcd --data-dir=/run/etcd --logger=zap \
        --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379
    configure_admission
    daemon control kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
        --advertise-address="$CONTROL_IP" --service-cluster-ip-range="$(each service_range)" \
        --tls-cert-file=/cluster/apiserver.crt --tls-private-key-file=/cluster/apiserver.key \
        --client-ca-file=/cluster/ca.crt --authorization-mode=Node,RBAC \
        --enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement \
        --admission-control-config-file=/cluster/admission.yaml --allow-privileged --enable-aggregator-routing \
        --kubelet-client-certificate=/cluster/apiserver.crt --kubelet-client-key=/cluster/apiserver.key \
        --kubelet-certificate-authority=/cluster/ca.crt --kubelet-preferred-address-types=InternalIP \
        --service-account-issuer=https://kubernetes.default.svc.cluster.local \
        --service-account-key-file=/cluster/service-accounts.key \
        --service-account-signing-key-file=/cluster/service-accounts.key \
        --feature-gates=MutatingAdmissionPolicy=true \
        --runtime-config=admissionregistration.k8s.io/v1beta1=true
    wait_for 120 "the API server" kubectl get --raw /readyz
    forbid_image_pulls

    # Streaming lists (WatchListClient) need a newer etcd than the packaged one.
    daemon control kube-controller-manager --kubeconfig=/cluster/controller-manager.kubeconfig \
        --feature-gates=WatchListClient=false --kube-api-qps=200 --kube-api-burst=200 \
        --leader-elect=false --secure-port=0 --use-service-account-credentials \
        --service-account-private-key-file=/cluster/service-accounts.key --root-ca-file=/cluster/ca.crt \
        --flex-volume-plugin-dir=/run/flex --node-monitor-grace-period=20s --node-monitor-period=2s
    daemon control kube-scheduler --kubeconfig=/cluster/scheduler.kubeconfig \
        --leader-elect=false --secure-port=0

    # Cluster names only: there is no upstream resolver.
    cat >"$SHARED/Corefile" <<EOF
cluster.local in-addr.arpa ip6.arpa {
    kubernetes {
        kubeconfig /cluster/admin.kubeconfig test
    }
}
. {
    template ANY ANY {
        rcode NXDOMAIN
    }
}
EOF
    daemon control coredns -conf /cluster/Corefile
}

configure_admission() {
    cat >"$SHARED/admission.yaml" <<'EOF'
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
- name: PodSecurity
  configuration:
    apiVersion: pod-security.admission.config.k8s.io/v1
    kind: PodSecurityConfiguration
    defaults: {enforce: restricted, enforce-version: latest}
- name: ResourceQuota
  configuration:
    apiVersion: apiserver.config.k8s.io/v1
    kind: ResourceQuotaConfiguration
    limitedResources:
    - resource: pods
      matchScopes:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
EOF
}

# Every container gets imagePullPolicy: Never, whatever its manifest says, so a
# missing image shows as ErrImageNeverPull and no node tries to fetch it.
forbid_image_pulls() {
    kubectl apply -f - >/dev/null <<'EOF'
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: never-pull}
spec:
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  mutations:
  - patchType: ApplyConfiguration
    applyConfiguration:
      expression: >-
        Object{spec: Object.spec{
          containers: object.spec.containers.map(c,
            Object.spec.containers{name: c.name, imagePullPolicy: "Never"}),
          initContainers: object.spec.?initContainers.orValue([]).map(c,
            Object.spec.initContainers{name: c.name, imagePullPolicy: "Never"})}}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: never-pull}
spec: {policyName: never-pull}
EOF
}

pulls_forbidden() {
    local restricted='{"runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"}}'
    [[ $(kubectl run probe --image=localhost/probe:1 --dry-run=server --override-type=json \
        --overrides="[{\"op\": \"add\", \"path\": \"/spec/containers/0/securityContext\", \"value\": $restricted}]" \
        -o 'jsonpath={.spec.containers[0].imagePullPolicy}') == Never ]]
}

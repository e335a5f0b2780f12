# Generated from crds/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    millrace.dev/version: "0.1.0"
  name: storageclusters.storage.millrace.dev
spec:
  group: storage.millrace.dev
  names:
    categories:
    - millrace
    kind: StorageCluster
    plural: storageclusters
    shortNames:
    - msc
    singular: storagecluster
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.health
      name: Health
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .status.drives
      name: Drives
      type: string
    - jsonPath: .status.layout
      name: Layout
      type: string
    - jsonPath: .status.canLose
      name: Can-lose
      type: string
    - jsonPath: .status.usable
      name: Usable
      type: string
    - jsonPath: .status.used
      name: Used
      type: string
    - jsonPath: .status.transport
      name: Transport
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A pool of drives, and a StorageClass of the same name.
        properties:
          spec:
            description: >-
              Where a pool's drives are, how its data is protected, and which nodes can mount
              it.
            properties:
              acceptAsynchronousFailover:
                description: |-
                  With metadata.postgres: go on after a failover to an asynchronous standby, as long as no loss is seen. Changes of
                  the last second may then go missing unnoticed. By default, such a failover stops the pool until it is restored.
                type: boolean
              archive:
                description: >-
                  Where volumes whose class has archiveAfter send their unused files. It can be
                  added, but not removed.
                nullable: true
                properties:
                  endpoint:
                    description: The server, such as https://minio.storage.svc:9000. AWS by default.
                    maxLength: 2048
                    nullable: true
                    pattern: ^https?://[^/]
                    type: string
                  region:
                    description: The bucket's region; us-east-1 by default.
                    maxLength: 64
                    nullable: true
                    type: string
                  secretName:
                    description: >-
                      A Secret in the operator's namespace, with AWS_ACCESS_KEY_ID,
                      AWS_SECRET_ACCESS_KEY and, unless a public authority vouches for the server, ca.crt.
                    maxLength: 253
                    minLength: 1
                    type: string
                  url:
                    description: s3://bucket/prefix/. Change it only after copying the objects there.
                    maxLength: 2048
                    pattern: ^s3://[^/]
                    type: string
                required:
                - secretName
                - url
                type: object
              clients:
                default:
                  cache:
                    directory: /var/lib/millrace/cache
                    scrubInterval: 168h
                  nodeSelector: {}
                description: The nodes that mount volumes and stage Datasets.
                properties:
                  cache:
                    default:
                      directory: /var/lib/millrace/cache
                      scrubInterval: 168h
                    description: Where each node stages Datasets, and keeps its local tier.
                    properties:
                      directory:
                        default: /var/lib/millrace/cache
                        description: >-
                          A host folder, best on local NVMe. Each cluster keeps to a folder of its own
                          name within it. A change waits until no local tier is in use. Its folder local-tier
                          has the only copy of files that have not drained.
                        pattern: ^/.
                        type: string
                      scrubInterval:
                        default: 168h
                        description: How often each node checks its staged files against their digests.
                        maxLength: 32
                        type: string
                        x-kubernetes-validations:
                        - message: >-
                            must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                            there is no unit for days
                          rule: >-
                            self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                            duration('10s')
                      size:
                        description: >-
                          The most that staged Datasets may take on a node. With or without it, they give
                          way to keep 17% of the disk, and 7% of its inodes, free.
                        minimum: 0.0
                        nullable: true
                        pattern: ^[0-9]{1,19}(\.[0-9]{1,9})?( ?([KMGTP]iB?|[kMGTP]B?|K?B)|[eE]1?[0-9])?$
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a size as a number and a unit of bytes, such as 500Gi, 500GB or 3.84T
                          rule: type(self) in [int] || self.endsWith('B') || isQuantity(self)
                    type: object
                  nodeAffinity:
                    description: >-
                      Further requirements on those nodes' labels, as in a pod's matchExpressions. A
                      node must meet them all.
                    items:
                      properties:
                        key:
                          description: The label's name.
                          maxLength: 317
                          minLength: 1
                          type: string
                        operator:
                          description: In, NotIn, Exists or DoesNotExist.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            type: string
                          maxItems: 1024
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and Exists and DoesNotExist take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 16
                    type: array
                  nodeSelector:
                    additionalProperties:
                      type: string
                    default: {}
                    description: The labels that client nodes have. Empty means every node.
                    type: object
                  sizes:
                    description: Overrides of the sizes that client daemons take from their hardware.
                    nullable: true
                    properties:
                      buffers:
                        description: >-
                          Each of a daemon's budgets for bytes in flight, from 64Mi to 64Gi. A daemon may
                          use several times as much memory.
                        maxLength: 16
                        nullable: true
                        type: string
                        x-kubernetes-validations:
                        - message: write a whole number of Mi or Gi, from 64Mi to 64Gi
                          rule: >-
                            self.matches('^((6[4-9]|[7-9][0-9]|[1-9][0-9]{2,3})Mi|([1-9]|[1-5][0-9]|6[0-4])Gi)B?$')
                      linkGbps:
                        description: |-
                          The speed of the links that Millrace uses on a node, all together, in Gbit/s. The other sizes follow it. By default,
                          what the node's links report.
                        format: int32
                        maximum: 25600.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      tcpConnections:
                        description: The most TCP connections for large calls to each address of a storage node.
                        format: int32
                        maximum: 64.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      threads:
                        description: How many threads move data.
                        format: int32
                        maximum: 1024.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                    type: object
                  tolerations:
                    description: Taints that client pods tolerate, besides nvidia.com/gpu.
                    items:
                      description: >-
                        The pod this Toleration is attached to tolerates any taint that matches the
                        triple <key,value,effect> using the matching operator <operator>.
                      properties:
                        effect:
                          description: >-
                            Effect indicates the taint effect to match. Empty means match all taint
                            effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                          type: string
                        key:
                          description: >-
                            Key is the taint key that the toleration applies to. Empty means match all
                            taint keys. If the key is empty, operator must be Exists; this combination means to
                            match all values and all keys.
                          type: string
                        operator:
                          description: >-
                            Operator represents a key's relationship to the value. Valid operators are
                            Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so
                            that a pod can tolerate all taints of a particular category.
                          type: string
                        tolerationSeconds:
                          description: >-
                            TolerationSeconds represents the period of time the toleration (which must be
                            of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                            default, it is not set, which means tolerate the taint forever (do not evict). Zero
                            and negative values will be treated as 0 (evict immediately) by the system.
                          format: int64
                          type: integer
                        value:
                          description: >-
                            Value is the taint value the toleration matches to. If the operator is Exists,
                            the value should be empty, otherwise just a regular string.
                          type: string
                      type: object
                    type: array
                type: object
              deletionPolicy:
                default: Retain
                description: |-
                  What deleting this object does to the pool. With Retain, drives and metadata stay as they are, and
                  applying the object again adopts them. Erase destroys all data, and needs erasePoolId.
                enum:
                - Retain
                - Erase
                type: string
              drain:
                description: >-
                  Nodes and drives to empty. They can be removed once the condition Drained is
                  true.
                items:
                  properties:
                    node:
                      description: The node's name.
                      type: string
                    path:
                      description: >-
                        One of its drives. Without it, all of them are drained, and the node's etcd
                        member moves too.
                      nullable: true
                      type: string
                  required:
                  - node
                  type: object
                maxItems: 1024
                type: array
              erasePoolId:
                description: "The pool that deletionPolicy: Erase may destroy, as status.poolId names it."
                nullable: true
                pattern: ^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$
                type: string
              keyGeneration:
                default: 0
                description: Changing this number replaces the cluster's keys, with no downtime.
                format: int32
                type: integer
              metadata:
                default:
                  directory: /var/lib/millrace/metadata
                description: >-
                  What holds file names and the pool's map. Adding postgres moves them there from
                  etcd, while the pool is in use.
                properties:
                  directory:
                    default: /var/lib/millrace/metadata
                    description: >-
                      A host folder for the members' data. Each cluster keeps to a folder of its own
                      name within it.
                    pattern: ^/.
                    type: string
                  members:
                    description: |-
                      How many etcd members run, each on its own storage node. Three survive the loss of one, and five
                      of two. By default, as many as it takes to match the parity, if there are enough nodes.
                    enum:
                    - 1
                    - 3
                    - 5
                    format: int32
                    nullable: true
                    type: integer
                  postgres:
                    description: "In place of etcd: a PostgreSQL server that you run, for more files than etcd holds."
                    nullable: true
                    properties:
                      secretName:
                        description: >-
                          A Secret in the operator's namespace, with the key uri and, unless a public
                          authority vouches for the server, ca.crt.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - secretName
                    type: object
                type: object
                x-kubernetes-validations:
                - message: metadata is immutable, except to add postgres
                  rule: self.directory == oldSelf.directory
                - message: metadata is immutable, except to add postgres
                  rule: has(self.postgres) || self == oldSelf
                - message: "members is for etcd: leave it out with postgres"
                  rule: "!has(self.postgres) || !has(self.members)"
              namespaces:
                description: What each namespace may use, besides the space that its ResourceQuota gives it.
                items:
                  properties:
                    cacheSize:
                      description: The most of each node's cache that its Datasets may have.
                      minimum: 0.0
                      nullable: true
                      pattern: ^[0-9]{1,19}(\.[0-9]{1,9})?( ?([KMGTP]iB?|[kMGTP]B?|K?B)|[eE]1?[0-9])?$
                      x-kubernetes-int-or-string: true
                    longestLock:
                      description: >-
                        How far ahead it may lock a snapshot or a revision; 8784h, which is 366 days,
                        by default.
                      maxLength: 32
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: >-
                          must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                          there is no unit for days
                        rule: >-
                          self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                          duration('10s')
                    maxBandwidth:
                      description: >-
                        The bytes a second that all of its pods may read from and write to volumes,
                        such as 10Gi; at least 1Mi.
                      minimum: 1048576.0
                      nullable: true
                      pattern: ^([1-9][0-9]{0,9}(\.[0-9]{1,9})?[MGTP]|0\.[0-9]{1,2}[GTP])i?B?$
                      x-kubernetes-int-or-string: true
                    maxIops:
                      description: The operations a second that all of its pods may make on volumes.
                      format: int64
                      minimum: 10.0
                      nullable: true
                      type: integer
                    maxPriority:
                      description: >-
                        The highest priority that its Datasets have against those of other namespaces;
                        0 by default.
                      format: int32
                      nullable: true
                      type: integer
                    mayPin:
                      description: Whether its Datasets may set warm.pinned; true by default.
                      nullable: true
                      type: boolean
                    name:
                      description: >-
                        A namespace, or "*" for all. A field that a namespace's own entry leaves out is
                        taken from "*".
                      maxLength: 63
                      pattern: ^(\*|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)$
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 1024
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              network:
                default:
                  port: 7400
                  tls: false
                  transport: Auto
                description: How data travels.
                properties:
                  attachments:
                    description: |-
                      Multus NetworkAttachmentDefinitions, as NAME or NAMESPACE/NAME. With any, storage and client pods leave the host's
                      network, and storage must name the attached interfaces, such as net*.
                    items:
                      pattern: ^([a-z0-9-]{1,63}/)?[a-z0-9.-]{1,253}$
                      type: string
                    maxItems: 16
                    type: array
                  devices:
                    additionalProperties:
                      maximum: 1000.0
                      minimum: 1.0
                      type: integer
                    description: "What storage and client pods request of a device plugin, such as {\"rdma/hca\": 1}. They run only on nodes that have it."
                    maxProperties: 16
                    type: object
                  dscp:
                    description: >-
                      The DSCP of RDMA traffic, by which a RoCE fabric puts it in its lossless class.
                      By default, the device's own.
                    format: int32
                    maximum: 63.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  port:
                    default: 7400
                    description: The first of the seven host ports that the cluster uses. Immutable.
                    format: int32
                    maximum: 65529.0
                    minimum: 1024.0
                    type: integer
                  relaxedOrdering:
                    description: >-
                      Whether RDMA devices may reorder their writes over PCIe, which is much faster
                      on some processors. True by default.
                    nullable: true
                    type: boolean
                  storage:
                    description: |-
                      A separate network for shards: ranges such as 10.1.0.0/16 or fd00:1::/64, or interfaces such as ib*. Clients use all of a
                      storage node's addresses that match, and its own address only while none of them works.
                    items:
                      pattern: >-
                        ^([0-9]{1,3}([.][0-9]{1,3}){3}/([12]?[0-9]|3[0-2])|[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}/[0-9]{1,3}|[a-zA-Z*?][a-zA-Z0-9*?._-]{0,30})$
                      type: string
                    maxItems: 16
                    type: array
                  tls:
                    default: false
                    description: >-
                      Encrypts the shards that travel over TCP. RDMA is never encrypted, so to cover
                      all of them set transport to TCP.
                    type: boolean
                  transport:
                    default: Auto
                    description: >-
                      Auto uses RDMA to each peer that it reaches, and TCP to the others. RDMA never
                      falls back.
                    enum:
                    - Auto
                    - RDMA
                    - TCP
                    type: string
                type: object
                x-kubernetes-validations:
                - message: port is immutable
                  rule: self.port == oldSelf.port
                - message: "attachments needs storage, which names their interfaces: try storage: ['net*']"
                  rule: "!has(self.attachments) || size(self.attachments) == 0 || (has(self.storage) && size(self.storage) > 0)"
              protection:
                default:
                  data: 4
                  failureDomain: kubernetes.io/hostname
                  parity: 2
                description: >-
                  How data is protected, unless a StorageClass says otherwise. Immutable once
                  status.poolId is set.
                properties:
                  data:
                    default: 4
                    description: Data cells in a stripe.
                    format: int32
                    maximum: 16.0
                    minimum: 1.0
                    type: integer
                  failureDomain:
                    default: kubernetes.io/hostname
                    description: >-
                      The node label whose values fail independently, or Drive. There must be data +
                      parity of them.
                    maxLength: 317
                    minLength: 1
                    type: string
                  parity:
                    default: 2
                    description: "Parity cells in a stripe: how many failure domains can be lost at once."
                    format: int32
                    maximum: 4.0
                    minimum: 0.0
                    type: integer
                type: object
              repair:
                default:
                  rebuildDelay: 10m
                  scrubInterval: 168h
                description: When drives are rebuilt and verified.
                properties:
                  rebuildDelay:
                    default: 10m
                    description: |-
                      How long a node may be down before its drives are rebuilt and its etcd member is replaced. A drive
                      that fails on a running node is rebuilt at once.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: >-
                        must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                        there is no unit for days
                      rule: >-
                        self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                        duration('10s')
                  scrubInterval:
                    default: 168h
                    description: How often each drive verifies its shards.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: >-
                        must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                        there is no unit for days
                      rule: >-
                        self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                        duration('10s')
                type: object
              storage:
                description: Named sets of nodes that hold the pool. A node can be in only one.
                items:
                  properties:
                    drives:
                      default: {}
                      description: |-
                        The drives to use on each node: none by default. Only blank ones are formatted; the others are
                        left untouched and listed in status.unusedDrives.
                      properties:
                        directories:
                          description: >-
                            Empty host folders to use as drives, each best on an XFS or ext4 file system of
                            its own.
                          items:
                            pattern: ^/.
                            type: string
                          maxItems: 64
                          type: array
                        minSize:
                          description: Block devices smaller than this are passed over.
                          minimum: 0.0
                          nullable: true
                          pattern: ^[0-9]{1,19}(\.[0-9]{1,9})?( ?([KMGTP]iB?|[kMGTP]B?|K?B)|[eE]1?[0-9])?$
                          x-kubernetes-int-or-string: true
                          x-kubernetes-validations:
                          - message: write a size as a number and a unit of bytes, such as 500Gi, 500GB or 3.84T
                            rule: type(self) in [int] || self.endsWith('B') || isQuantity(self)
                        model:
                          description: A glob for the model that a block device reports, such as "KCM7*".
                          maxLength: 128
                          minLength: 1
                          nullable: true
                          type: string
                        networkAttached:
                          description: |-
                            Also format blank disks that are attached over a network, such as EBS, Persistent Disk, NVMe-oF and iSCSI volumes.
                            Those may be other tenants', so by default only a model that names them does. If several nodes see one, only one uses it.
                          type: boolean
                        paths:
                          description: >-
                            Globs for block devices, such as /dev/nvme*n1. With a model too, a device must
                            match both.
                          items:
                            pattern: ^/dev/.
                            type: string
                          maxItems: 64
                          type: array
                      type: object
                      x-kubernetes-validations:
                      - message: minSize only narrows model or paths; set one of them
                        rule: "!has(self.minSize) || has(self.model) || has(self.paths)"
                    name:
                      description: Part of the name of the set's DaemonSet.
                      pattern: ^[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?$
                      type: string
                    nodeAffinity:
                      description: >-
                        Further requirements on those nodes' labels, as in a pod's matchExpressions. A
                        node must meet them all.
                      items:
                        properties:
                          key:
                            description: The label's name.
                            maxLength: 317
                            minLength: 1
                            type: string
                          operator:
                            description: In, NotIn, Exists or DoesNotExist.
                            enum:
                            - In
                            - NotIn
                            - Exists
                            - DoesNotExist
                            type: string
                          values:
                            description: The values for In and NotIn.
                            items:
                              type: string
                            maxItems: 1024
                            type: array
                        required:
                        - key
                        - operator
                        type: object
                        x-kubernetes-validations:
                        - message: In and NotIn need values, and Exists and DoesNotExist take none
                          rule: >-
                            (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                            0)
                      maxItems: 16
                      type: array
                    nodeSelector:
                      additionalProperties:
                        type: string
                      default: {}
                      description: The labels that the set's nodes have. Empty means every node.
                      type: object
                    sizes:
                      description: Overrides of the sizes that the set's storage daemons take from their hardware.
                      nullable: true
                      properties:
                        buffers:
                          description: >-
                            Each of a daemon's budgets for bytes in flight, from 64Mi to 64Gi. A daemon may
                            use several times as much memory.
                          maxLength: 16
                          nullable: true
                          type: string
                          x-kubernetes-validations:
                          - message: write a whole number of Mi or Gi, from 64Mi to 64Gi
                            rule: >-
                              self.matches('^((6[4-9]|[7-9][0-9]|[1-9][0-9]{2,3})Mi|([1-9]|[1-5][0-9]|6[0-4])Gi)B?$')
                        linkGbps:
                          description: |-
                            The speed of the links that Millrace uses on a node, all together, in Gbit/s. The other sizes follow it. By default,
                            what the node's links report.
                          format: int32
                          maximum: 25600.0
                          minimum: 1.0
                          nullable: true
                          type: integer
                        tcpConnections:
                          description: The most TCP connections for large calls to each address of a storage node.
                          format: int32
                          maximum: 64.0
                          minimum: 1.0
                          nullable: true
                          type: integer
                        threads:
                          description: How many threads move data.
                          format: int32
                          maximum: 1024.0
                          minimum: 1.0
                          nullable: true
                          type: integer
                      type: object
                    tolerations:
                      description: Taints that the set's pods tolerate, besides nvidia.com/gpu.
                      items:
                        description: >-
                          The pod this Toleration is attached to tolerates any taint that matches the
                          triple <key,value,effect> using the matching operator <operator>.
                        properties:
                          effect:
                            description: >-
                              Effect indicates the taint effect to match. Empty means match all taint
                              effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                            type: string
                          key:
                            description: >-
                              Key is the taint key that the toleration applies to. Empty means match all
                              taint keys. If the key is empty, operator must be Exists; this combination means to
                              match all values and all keys.
                            type: string
                          operator:
                            description: >-
                              Operator represents a key's relationship to the value. Valid operators are
                              Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so
                              that a pod can tolerate all taints of a particular category.
                            type: string
                          tolerationSeconds:
                            description: >-
                              TolerationSeconds represents the period of time the toleration (which must be
                              of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                              default, it is not set, which means tolerate the taint forever (do not evict). Zero
                              and negative values will be treated as 0 (evict immediately) by the system.
                            format: int64
                            type: integer
                          value:
                            description: >-
                              Value is the taint value the toleration matches to. If the operator is Exists,
                              the value should be empty, otherwise just a regular string.
                            type: string
                        type: object
                      type: array
                  required:
                  - name
                  type: object
                maxItems: 16
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              trash:
                default:
                  retention: 24h
                description: What becomes of deleted volumes, snapshots and Datasets.
                properties:
                  retention:
                    default: 24h
                    description: |-
                      How long deleted volumes, snapshots and Datasets can be brought back, unless the pool needs the room. Shards and
                      archived objects that the metadata does not know are kept this long too, however full the pool is.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: >-
                        must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                        there is no unit for days
                      rule: >-
                        self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                        duration('10s')
                type: object
            required:
            - storage
            type: object
            x-kubernetes-validations:
            - message: "deletionPolicy: Erase and erasePoolId, which must be status.poolId, go together"
              rule: (self.deletionPolicy == 'Erase') == has(self.erasePoolId)
            - message: "acceptAsynchronousFailover is for metadata.postgres: leave it out with etcd"
              rule: "!has(self.acceptAsynchronousFailover) || !self.acceptAsynchronousFailover || has(self.metadata.postgres)"
            - message: archive cannot be removed, since it may have the only copy of some files
              rule: has(self.archive) || !has(oldSelf.archive)
          status:
            default:
              observedGeneration: -1
            description: The pool as the operator last saw it.
            nullable: true
            properties:
              cacheDirectory:
                description: The spec.clients.cache.directory that is in effect.
                nullable: true
                type: string
              canLose:
                description: How many more failure domains can go with no loss of data or metadata.
                nullable: true
                type: string
              conditions:
                default: []
                description: |-
                  Ready: volumes can be used. Healthy: nothing is down. Writable: a write would succeed. UpToDate: every pod has the current image, spec and
                  keys. DrainAllowed: any one storage node can be drained. ArchiveReady, Drained, Erasing: present when the spec asks for them.
                  MetadataMoved: present from when a move to PostgreSQL is asked for.
                  NodesEmptied: present, and false, while a node that is being removed has something that the pool needs.
                  PodsPlaced: present, and false, while a pod cannot be made or scheduled.
                  Reconciling: present while a change of the spec is taking effect. Stalled: present while only another change can help.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              driveStates:
                additionalProperties:
                  format: int32
                  type: integer
                default: {}
                description: How many drives are in each state.
                type: object
              drives:
                description: >-
                  Drives that are up, of those in the pool. A dead drive counts until it has been
                  taken out of its node.
                nullable: true
                type: string
              health:
                description: Healthy; Degraded, with less to spare than was asked for; or Unavailable.
                nullable: true
                type: string
              image:
                description: >-
                  The image of the operator that wrote this status, which is the one that
                  UpToDate goes by.
                nullable: true
                type: string
              layout:
                description: Data and parity cells in a stripe.
                nullable: true
                type: string
              lockedUntil:
                description: When the last lock on a snapshot or a revision ends. Erase waits until then.
                format: date-time
                nullable: true
                type: string
              metadataChosenAt:
                default: 0
                description: When those were chosen, in seconds since the Unix epoch.
                format: int64
                type: integer
              metadataFounding:
                default: false
                description: "Whether the members may start an empty etcd: from when they are first chosen, or reset, until they have."
                type: boolean
              metadataMembers:
                default: []
                description: Where etcd runs.
                items:
                  properties:
                    address:
                      description: Its internal IP address.
                      type: string
                    node:
                      description: The node's name.
                      type: string
                  required:
                  - address
                  - node
                  type: object
                type: array
              metadataMoved:
                description: Whether the metadata has moved from etcd to PostgreSQL.
                type: boolean
              metadataResets:
                default: 0
                description: How often etcd has been reset by the annotation millrace.dev/reset-metadata.
                format: int32
                type: integer
              nodes:
                description: Storage nodes that are serving, of those selected.
                nullable: true
                type: string
              observedGeneration:
                description: >-
                  The metadata.generation that this status is about, or -1 until the operator has
                  seen the object.
                format: int64
                nullable: true
                type: integer
              ownsArchive:
                description: |-
                  Whether the pool is serving and its archive passes its check, which shows that no copy has claimed it. `Erase` deletes
                  archived objects only if so.
                nullable: true
                type: boolean
              poolId:
                description: The UUID in the labels of the pool's drives.
                nullable: true
                type: string
              progress:
                description: What is being rebuilt, drained or balanced, and how far that is.
                nullable: true
                type: string
              transport:
                description: "What client nodes reach the drives over: RDMA, TCP or Mixed."
                nullable: true
                type: string
              troubledDrives:
                default: []
                description: Up to 100 of the pool's drives that are not simply up, the worst first.
                items:
                  properties:
                    node:
                      description: The node's name.
                      type: string
                    path:
                      description: The device or folder.
                      type: string
                    reason:
                      description: Why it is in that state.
                      type: string
                    state:
                      description: Lost, Away, Slow, Full, Draining, Drained, Retired, Refused or Up.
                      type: string
                  required:
                  - node
                  - path
                  - reason
                  - state
                  type: object
                type: array
              unusedDrives:
                default: []
                description: >-
                  Up to 100 drives that the selectors name and the pool does not use, each with
                  the reason.
                items:
                  properties:
                    node:
                      description: The node's name.
                      type: string
                    path:
                      description: The device or folder.
                      type: string
                    reason:
                      description: Why it is in that state.
                      type: string
                    state:
                      description: Lost, Away, Slow, Full, Draining, Drained, Retired, Refused or Up.
                      type: string
                  required:
                  - node
                  - path
                  - reason
                  - state
                  type: object
                type: array
              usable:
                description: What the drives that are up hold after parity.
                nullable: true
                type: string
              used:
                description: How much of that is taken.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: StorageCluster
        type: object
        x-kubernetes-validations:
        - message: >-
            the name must be at most 30 lower-case letters, digits and dashes, and begin
            with a letter
          rule: self.metadata.name.matches('^[a-z]([a-z0-9-]{0,28}[a-z0-9])?$')
        - message: protection is immutable once the pool exists; a StorageClass can set another
          rule: "!has(oldSelf.status) || !has(oldSelf.status.poolId) || self.spec.protection == oldSelf.spec.protection"
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    millrace.dev/version: "0.1.0"
  name: datasets.storage.millrace.dev
spec:
  group: storage.millrace.dev
  names:
    categories:
    - millrace
    kind: Dataset
    plural: datasets
    shortNames:
    - mds
    singular: dataset
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.size
      name: Size
      type: string
    - jsonPath: .status.files
      name: Files
      type: integer
    - jsonPath: .status.progress
      name: Progress
      type: string
    - jsonPath: .status.eta
      name: ETA
      type: string
    - jsonPath: .status.warm
      name: Warm
      type: string
    - jsonPath: .status.revision
      name: Revision
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Read-only files, imported once and staged on local disks, with a
          PersistentVolumeClaim of the same name.
        properties:
          spec:
            description: Where a Dataset's files come from, and which nodes keep a copy.
            properties:
              cluster:
                description: >-
                  The StorageCluster that holds the Dataset. Optional where there is only one.
                  Immutable.
                maxLength: 30
                minLength: 1
                nullable: true
                type: string
              exclude:
                description: Globs for paths to leave out, even if included.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
              import:
                description: >-
                  How the source is read, and by what pods. Changing the pods restarts a running
                  import, which keeps what it has copied.
                nullable: true
                properties:
                  annotations:
                    additionalProperties:
                      type: string
                    description: Annotations for the pods.
                    type: object
                  env:
                    description: Variables for the pods, such as HTTPS_PROXY.
                    items:
                      description: EnvVar represents an environment variable present in a Container.
                      properties:
                        name:
                          description: Name of the environment variable. Must be a C_IDENTIFIER.
                          type: string
                        value:
                          description: "Variable references $(VAR_NAME) are expanded using the previously defined environment variables in the container and any service environment variables. If a variable cannot be resolved, the reference in the input string will be unchanged. Double $$ are reduced to a single $, which allows for escaping the $(VAR_NAME) syntax: i.e. \"$$(VAR_NAME)\" will produce the string literal \"$(VAR_NAME)\". Escaped references will never be expanded, regardless of whether the variable exists or not. Defaults to \"\"."
                          type: string
                        valueFrom:
                          description: >-
                            Source for the environment variable's value. Cannot be used if value is not
                            empty.
                          properties:
                            configMapKeyRef:
                              description: Selects a key of a ConfigMap.
                              properties:
                                key:
                                  description: The key to select.
                                  type: string
                                name:
                                  description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                                  type: string
                                optional:
                                  description: Specify whether the ConfigMap or its key must be defined
                                  type: boolean
                              required:
                              - key
                              - name
                              type: object
                            fieldRef:
                              description: "Selects a field of the pod: supports metadata.name, metadata.namespace, `metadata.labels['<KEY>']`, `metadata.annotations['<KEY>']`, spec.nodeName, spec.serviceAccountName, status.hostIP, status.podIP, status.podIPs."
                              properties:
                                apiVersion:
                                  description: Version of the schema the FieldPath is written in terms of, defaults to "v1".
                                  type: string
                                fieldPath:
                                  description: Path of the field to select in the specified API version.
                                  type: string
                              required:
                              - fieldPath
                              type: object
                            resourceFieldRef:
                              description: "Selects a resource of the container: only resources limits and requests (limits.cpu, limits.memory, limits.ephemeral-storage, requests.cpu, requests.memory and requests.ephemeral-storage) are currently supported."
                              properties:
                                containerName:
                                  description: "Container name: required for volumes, optional for env vars"
                                  type: string
                                divisor:
                                  description: Specifies the output format of the exposed resources, defaults to "1"
                                  nullable: true
                                  x-kubernetes-int-or-string: true
                                resource:
                                  description: "Required: resource to select"
                                  type: string
                              required:
                              - resource
                              type: object
                            secretKeyRef:
                              description: Selects a key of a secret in the pod's namespace
                              properties:
                                key:
                                  description: The key of the secret to select from.  Must be a valid secret key.
                                  type: string
                                name:
                                  description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                                  type: string
                                optional:
                                  description: Specify whether the Secret or its key must be defined
                                  type: boolean
                              required:
                              - key
                              - name
                              type: object
                          type: object
                      required:
                      - name
                      type: object
                    type: array
                  labels:
                    additionalProperties:
                      type: string
                    description: Labels for the Job and its pods, such as kueue.x-k8s.io/queue-name.
                    type: object
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: The labels that the pods' nodes must have.
                    type: object
                  parallelism:
                    default: 1
                    description: How many pods share the work.
                    format: int32
                    maximum: 64.0
                    minimum: 1.0
                    type: integer
                  priorityClassName:
                    description: The pods' PriorityClass.
                    nullable: true
                    type: string
                  resources:
                    description: >-
                      Each pod's requests and limits, in place of the chart's. Write half a CPU as
                      500m. Under a quota on limits, those that are left out are 1 CPU and 2Gi.
                    nullable: true
                    properties:
                      claims:
                        description: |-
                          Claims lists the names of resources, defined in spec.resourceClaims, that are used by this container.

                          This is an alpha field and requires enabling the DynamicResourceAllocation feature gate.

                          This field is immutable. It can only be set for containers.
                        items:
                          description: ResourceClaim references one entry in PodSpec.ResourceClaims.
                          properties:
                            name:
                              description: >-
                                Name must match the name of one entry in pod.spec.resourceClaims of the Pod
                                where this field is used. It makes that resource available inside a container.
                              type: string
                            request:
                              description: >-
                                Request is the name chosen for a request in the referenced claim. If empty,
                                everything from the claim is made available, otherwise only the result of this
                                request.
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                      limits:
                        additionalProperties:
                          description: |-
                            Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.

                            The serialization format is:

                            ``` <quantity>        ::= <signedNumber><suffix>

                            	(Note that <suffix> may be empty, from the "" case in <decimalSI>.)

                            <digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= "+" | "-" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei

                            	(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)

                            <decimalSI>       ::= m | "" | k | M | G | T | P | E

                            	(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)

                            <decimalExponent> ::= "e" <signedNumber> | "E" <signedNumber> ```

                            No matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.

                            When a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.

                            Before serializing, Quantity will be put in "canonical form". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:

                            - No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.

                            The sign will be omitted unless the number is negative.

                            Examples:

                            - 1.5 will be serialized as "1500m" - 1.5Gi will be serialized as "1536Mi"

                            Note that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.

                            Non-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)

                            This format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation.
                          x-kubernetes-int-or-string: true
                        description: "Limits describes the maximum amount of compute resources allowed. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                        type: object
                      requests:
                        additionalProperties:
                          description: |-
                            Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.

                            The serialization format is:

                            ``` <quantity>        ::= <signedNumber><suffix>

                            	(Note that <suffix> may be empty, from the "" case in <decimalSI>.)

                            <digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= "+" | "-" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei

                            	(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)

                            <decimalSI>       ::= m | "" | k | M | G | T | P | E

                            	(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)

                            <decimalExponent> ::= "e" <signedNumber> | "E" <signedNumber> ```

                            No matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.

                            When a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.

                            Before serializing, Quantity will be put in "canonical form". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:

                            - No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.

                            The sign will be omitted unless the number is negative.

                            Examples:

                            - 1.5 will be serialized as "1500m" - 1.5Gi will be serialized as "1536Mi"

                            Note that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.

                            Non-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)

                            This format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation.
                          x-kubernetes-int-or-string: true
                        description: "Requests describes the minimum amount of compute resources required. If Requests is omitted for a container, it defaults to Limits if that is explicitly specified, otherwise to an implementation-defined value. Requests cannot exceed Limits. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                        type: object
                    type: object
                  skipInvalidNames:
                    default: false
                    description: Leave out, and count, what cannot be a file, instead of failing.
                    type: boolean
                  tolerations:
                    description: Taints that the pods tolerate.
                    items:
                      description: >-
                        The pod this Toleration is attached to tolerates any taint that matches the
                        triple <key,value,effect> using the matching operator <operator>.
                      properties:
                        effect:
                          description: >-
                            Effect indicates the taint effect to match. Empty means match all taint
                            effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                          type: string
                        key:
                          description: >-
                            Key is the taint key that the toleration applies to. Empty means match all
                            taint keys. If the key is empty, operator must be Exists; this combination means to
                            match all values and all keys.
                          type: string
                        operator:
                          description: >-
                            Operator represents a key's relationship to the value. Valid operators are
                            Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so
                            that a pod can tolerate all taints of a particular category.
                          type: string
                        tolerationSeconds:
                          description: >-
                            TolerationSeconds represents the period of time the toleration (which must be
                            of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                            default, it is not set, which means tolerate the taint forever (do not evict). Zero
                            and negative values will be treated as 0 (evict immediately) by the system.
                          format: int64
                          type: integer
                        value:
                          description: >-
                            Value is the taint value the toleration matches to. If the operator is Exists,
                            the value should be empty, otherwise just a regular string.
                          type: string
                      type: object
                    type: array
                type: object
              include:
                description: >-
                  Globs for the paths to import; all by default. Each must match a file. * stays
                  within a directory, and ** crosses them.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
              locks:
                description: >-
                  Revisions that nothing may remove before a time. A lock can only move later,
                  and outlasts its entry here.
                items:
                  properties:
                    revision:
                      description: One of status.revisions.
                      pattern: ^[0-9a-f]{6,64}$
                      type: string
                    until:
                      description: A time such as 2030-01-31T00:00:00Z.
                      format: date-time
                      type: string
                  required:
                  - revision
                  - until
                  type: object
                maxItems: 256
                type: array
              priority:
                description: >-
                  When a node's cache is full, a Dataset takes room from those of lower priority;
                  0 by default. Against other namespaces it counts only as far as the
                  StorageCluster allows.
                format: int32
                nullable: true
                type: integer
              refresh:
                description: When to look at the source again. Only what has changed is read.
                nullable: true
                properties:
                  interval:
                    description: How long after each import to start the next, such as 24h.
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: >-
                        must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                        there is no unit for days
                      rule: >-
                        self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                        duration('10s')
                  request:
                    description: Any text, such as the date. Changing it starts a refresh now.
                    maxLength: 256
                    nullable: true
                    type: string
                type: object
              revision:
                description: One of status.revisions, for pods to get in place of the newest.
                nullable: true
                pattern: ^[0-9a-f]{6,64}$
                type: string
              revisionHistoryLimit:
                description: >-
                  How many revisions to keep besides the newest, and besides any that is pinned
                  or in use; 2 by default.
                format: int32
                maximum: 16.0
                minimum: 0.0
                nullable: true
                type: integer
              shareWith:
                description: >-
                  The namespaces that may read this Dataset, through source.dataset of one of
                  their own; "*" is all.
                items:
                  pattern: ^(\*|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)$
                  type: string
                maxItems: 128
                type: array
              source:
                description: Where the files come from. Changing it, include or exclude makes a new revision.
                properties:
                  dataset:
                    description: Another Dataset, whose shareWith names this namespace. Nothing is copied.
                    nullable: true
                    properties:
                      name:
                        description: The Dataset's name there.
                        maxLength: 253
                        minLength: 1
                        type: string
                      namespace:
                        description: The owner's namespace.
                        maxLength: 63
                        minLength: 1
                        type: string
                    required:
                    - name
                    - namespace
                    type: object
                  http:
                    description: Files named by their URLs.
                    nullable: true
                    properties:
                      caBundle:
                        description: PEM certificates to trust in place of the public authorities.
                        maxLength: 65536
                        nullable: true
                        type: string
                      files:
                        description: The files. Archives are not unpacked.
                        items:
                          properties:
                            path:
                              description: Its path in the Dataset. By default, the last segment of the URL.
                              maxLength: 3072
                              minLength: 1
                              nullable: true
                              type: string
                            sha256:
                              description: The import fails unless the file has this SHA-256.
                              nullable: true
                              pattern: ^[0-9a-fA-F]{64}$
                              type: string
                            url:
                              description: Where to get it. Redirects are followed.
                              maxLength: 4096
                              pattern: ^https?://[^/]
                              type: string
                          required:
                          - url
                          type: object
                        maxItems: 1024
                        minItems: 1
                        type: array
                      serviceAccountName:
                        description: The ServiceAccount that the import runs as.
                        maxLength: 253
                        minLength: 1
                        nullable: true
                        type: string
                    required:
                    - files
                    type: object
                  huggingFace:
                    description: One commit of a model or a dataset on the Hugging Face Hub.
                    nullable: true
                    properties:
                      caBundle:
                        description: PEM certificates to trust in place of the public authorities.
                        maxLength: 65536
                        nullable: true
                        type: string
                      endpoint:
                        description: A mirror of the Hub.
                        maxLength: 2048
                        nullable: true
                        pattern: ^https?://[^/]
                        type: string
                      repo:
                        description: owner/name
                        maxLength: 256
                        pattern: ^[\w.-]+(/[\w.-]+)?$
                        type: string
                      revision:
                        default: main
                        description: >-
                          A branch, a tag or a commit. Each import resolves it once, and status shows the
                          commit.
                        maxLength: 256
                        minLength: 1
                        type: string
                      secretName:
                        description: A Secret in this namespace with HF_TOKEN.
                        maxLength: 253
                        minLength: 1
                        nullable: true
                        type: string
                      serviceAccountName:
                        description: The ServiceAccount that the import runs as.
                        maxLength: 253
                        minLength: 1
                        nullable: true
                        type: string
                      type:
                        default: model
                        description: model or dataset.
                        enum:
                        - model
                        - dataset
                        type: string
                    required:
                    - repo
                    type: object
                  pvc:
                    description: A folder of another claim in this namespace, such as one on NFS or Lustre.
                    nullable: true
                    properties:
                      claimName:
                        description: The claim, which is mounted read-only.
                        maxLength: 253
                        minLength: 1
                        type: string
                      path:
                        description: A folder within it. By default, all of it.
                        maxLength: 3072
                        nullable: true
                        type: string
                      runAsGroup:
                        description: The group to read as. By default, the same number as the user.
                        format: int32
                        minimum: 0.0
                        nullable: true
                        type: integer
                      runAsUser:
                        description: The user to read as; by default 65534, or the one that OpenShift assigns.
                        format: int32
                        minimum: 0.0
                        nullable: true
                        type: integer
                      waitForWriters:
                        description: |-
                          Whether the import waits while a pod or an unfinished Job can write to the folder; true by default. Set it to false
                          for a finished folder of a claim that is still in use.
                        nullable: true
                        type: boolean
                    required:
                    - claimName
                    type: object
                  s3:
                    description: Every object under a prefix, in S3 or a server that speaks its protocol.
                    nullable: true
                    properties:
                      caBundle:
                        description: PEM certificates to trust in place of the public authorities.
                        maxLength: 65536
                        nullable: true
                        type: string
                      endpoint:
                        description: The server, such as https://minio.storage.svc:9000. AWS by default.
                        maxLength: 2048
                        nullable: true
                        pattern: ^https?://[^/]
                        type: string
                      pathStyle:
                        description: |-
                          Whether the bucket goes in the path, not in the host's name. By default, if there is an endpoint or
                          the bucket's name has a dot.
                        nullable: true
                        type: boolean
                      region:
                        description: The bucket's region; us-east-1 by default.
                        maxLength: 64
                        nullable: true
                        type: string
                      roleArn:
                        description: >-
                          The role to assume. Not needed where a webhook takes it from the
                          ServiceAccount, as on EKS.
                        maxLength: 2048
                        minLength: 1
                        nullable: true
                        type: string
                      secretName:
                        description: |-
                          A Secret in this namespace with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, if needed,
                          AWS_SESSION_TOKEN. With neither this nor a role, requests are anonymous.
                        maxLength: 253
                        minLength: 1
                        nullable: true
                        type: string
                      serviceAccountName:
                        description: >-
                          The ServiceAccount that the import runs as, and whose token it exchanges for a
                          role.
                        maxLength: 253
                        minLength: 1
                        nullable: true
                        type: string
                      stsEndpoint:
                        description: >-
                          Where to assume it. By default, AWS's STS for a role of an AWS account, and the
                          endpoint for any other roleArn.
                        maxLength: 2048
                        nullable: true
                        pattern: ^https?://[^/]
                        type: string
                      url:
                        description: "s3://bucket/prefix/. The prefix is a folder: \"corpus\" does not match \"corpus-old/\"."
                        maxLength: 2048
                        type: string
                        x-kubernetes-validations:
                        - message: url must look like s3://bucket/prefix/
                          rule: self.matches('^s3://[^/]')
                    required:
                    - url
                    type: object
                    x-kubernetes-validations:
                    - message: roleArn needs serviceAccountName, and no secretName
                      rule: "!has(self.roleArn) || (has(self.serviceAccountName) && !has(self.secretName))"
                    - message: stsEndpoint needs serviceAccountName
                      rule: "!has(self.stsEndpoint) || has(self.serviceAccountName)"
                type: object
                x-kubernetes-validations:
                - message: source must have exactly one of s3, huggingFace, http, pvc and dataset
                  rule: "[has(self.s3), has(self.huggingFace), has(self.http), has(self.pvc), has(self.dataset)].exists_one(x, x)"
                - message: source.dataset cannot be added, changed or removed; make a new Dataset
                  rule: "has(self.dataset) ? has(oldSelf.dataset) && self.dataset == oldSelf.dataset : !has(oldSelf.dataset)"
              warm:
                description: >-
                  The nodes to stage on ahead of time. Any other client node stages files as pods
                  there read them.
                nullable: true
                properties:
                  bandwidth:
                    description: >-
                      The bytes a second at which each node may warm, such as 500Mi. What pods read
                      is not limited.
                    minimum: 0.0
                    nullable: true
                    pattern: ^[0-9]{1,19}(\.[0-9]{1,9})?( ?([KMGTP]iB?|[kMGTP]B?|K?B)|[eE]1?[0-9])?$
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: write a size as a number and a unit of bytes, such as 500Gi, 500GB or 3.84T
                      rule: type(self) in [int] || self.endsWith('B') || isQuantity(self)
                  nodeSelector:
                    additionalProperties:
                      type: string
                    default: {}
                    description: The labels that the nodes have. Empty means every client node.
                    type: object
                  pinned:
                    default: false
                    description: >-
                      Never evict it from those nodes, and evict any Dataset of this namespace that
                      is neither pinned nor in use to fit it.
                    type: boolean
                type: object
            required:
            - source
            type: object
            x-kubernetes-validations:
            - message: cluster is immutable
              rule: >-
                has(self.cluster) == has(oldSelf.cluster) && (!has(self.cluster) ||
                self.cluster == oldSelf.cluster)
            - message: >-
                with source.dataset, include, exclude, import, refresh, revisionHistoryLimit,
                locks and shareWith are the owner's to set
              rule: "!has(self.source.dataset) || !(has(self.include) || has(self.exclude) || has(self.__import__) || has(self.refresh) || has(self.revisionHistoryLimit) || has(self.locks) || has(self.shareWith))"
          status:
            default:
              observedGeneration: -1
            description: What exists of the Dataset, in the pool and on nodes.
            nullable: true
            properties:
              bytes:
                description: The files' total size.
                format: int64
                nullable: true
                type: integer
              cluster:
                description: The StorageCluster that holds it.
                nullable: true
                type: string
              conditions:
                default: []
                description: |-
                  Ready: a verified, protected copy is in the pool. Warm: every selected node has its own. UpToDate: no
                  refresh is under way, and pods get the revision that the spec asks for. Reconciling: present while a change
                  of the spec is taking effect. Stalled: present while only another change can help.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              eta:
                description: How much longer the import should take.
                nullable: true
                type: string
              files:
                description: How many files there are.
                format: int64
                nullable: true
                type: integer
              lastRefreshTime:
                description: When an import last succeeded, whether or not it found a change.
                format: date-time
                nullable: true
                type: string
              nodeLabel:
                description: >-
                  The label that a node has, with the value "true", while it holds all of the
                  revision.
                nullable: true
                type: string
              observedGeneration:
                description: >-
                  The metadata.generation that this status is about, or -1 until the operator has
                  seen the object.
                format: int64
                nullable: true
                type: integer
              phase:
                description: Pending, Importing, Failed (and being tried again), Ready or Warm.
                nullable: true
                type: string
              progress:
                description: How much of the latest import is done.
                nullable: true
                type: string
              rate:
                description: How fast, while an import runs.
                nullable: true
                type: string
              revision:
                description: "What pods get: the start of a digest of the files' paths, modes and contents."
                nullable: true
                type: string
              revisions:
                default: []
                description: The revisions that are kept, newest first, up to 32.
                items:
                  properties:
                    bytes:
                      description: Their total size.
                      format: int64
                      type: integer
                    commit:
                      description: The Hugging Face commit that it was read from.
                      nullable: true
                      type: string
                    files:
                      description: How many files it has.
                      format: int64
                      type: integer
                    lockedUntil:
                      description: Until when it is locked.
                      format: date-time
                      nullable: true
                      type: string
                    revision:
                      description: As spec.revision takes it.
                      type: string
                  required:
                  - bytes
                  - files
                  - revision
                  type: object
                type: array
              size:
                description: The files' total size, rounded.
                nullable: true
                type: string
              skipped:
                description: How many names were left out by import.skipInvalidNames.
                format: int64
                nullable: true
                type: integer
              warm:
                description: Selected nodes that hold a verified copy, of all selected.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Dataset
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    millrace.dev/version: "0.1.0"
  name: snapshots.storage.millrace.dev
spec:
  group: storage.millrace.dev
  names:
    categories:
    - millrace
    kind: Snapshot
    plural: snapshots
    singular: snapshot
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.claimName
      name: Claim
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.time
      name: Time
      type: string
    - jsonPath: .status.size
      name: Size
      type: string
    - jsonPath: .status.lockedUntil
      name: Locked-until
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A claim's files as they were at one moment. Pods see them at .snapshots/NAME,
          and a new claim can start with them.
        properties:
          spec:
            description: Which claim to keep, and for how long at least.
            properties:
              adopt:
                description: >-
                  Take no new snapshot, and stand for the one that an earlier object of this name
                  has left in the pool.
                type: boolean
              claimName:
                description: The PersistentVolumeClaim, in this namespace. Immutable.
                maxLength: 253
                minLength: 1
                type: string
              lockedUntil:
                description: >-
                  A time such as 2030-01-31T00:00:00Z, before which nothing can remove the
                  snapshot. It can only move later.
                format: date-time
                nullable: true
                type: string
            required:
            - claimName
            type: object
            x-kubernetes-validations:
            - message: claimName is immutable
              rule: self.claimName == oldSelf.claimName
          status:
            default:
              observedGeneration: -1
            nullable: true
            properties:
              bytes:
                description: The size of its files.
                format: int64
                nullable: true
                type: integer
              conditions:
                default: []
                description: "Ready: it has been taken, and is locked as the spec asks."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              handle:
                description: The StorageCluster and the snapshot's name in its pool, as CLUSTER/NAME.
                nullable: true
                type: string
              lockedUntil:
                description: Until when the pool has it locked.
                format: date-time
                nullable: true
                type: string
              observedGeneration:
                description: >-
                  The metadata.generation that this status is about, or -1 until the operator has
                  seen the object.
                format: int64
                nullable: true
                type: integer
              size:
                description: >-
                  The size of its files, rounded. A claim that starts with them must ask for at
                  least `bytes`.
                nullable: true
                type: string
              time:
                description: When it was taken.
                format: date-time
                nullable: true
                type: string
              volume:
                description: >-
                  The volume that it is of, by its name in the pool. A claim that is made again
                  has another.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Snapshot
        type: object
        x-kubernetes-validations:
        - message: lockedUntil can only move later than status.lockedUntil
          rule: >-
            self.spec == oldSelf.spec || !has(oldSelf.status) ||
            !has(oldSelf.status.lockedUntil) || (has(self.spec.lockedUntil) && self.spec.lockedUntil >=
            oldSelf.status.lockedUntil)
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    millrace.dev/version: "0.1.0"
  name: snapshotschedules.storage.millrace.dev
spec:
  group: storage.millrace.dev
  names:
    categories:
    - millrace
    kind: SnapshotSchedule
    plural: snapshotschedules
    singular: snapshotschedule
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.claimName
      name: Claim
      type: string
    - jsonPath: .spec.interval
      name: Interval
      type: string
    - jsonPath: .spec.keep
      name: Keep
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.lastSnapshotTime
      name: Last
      type: date
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Makes a Snapshot of a claim at regular times, and deletes the oldest.
        properties:
          spec:
            description: How often to take snapshots of a claim, and how many to keep.
            properties:
              claimName:
                description: The PersistentVolumeClaim, in this namespace. Immutable.
                maxLength: 253
                minLength: 1
                type: string
              interval:
                description: >-
                  The time between snapshots, such as 1h. They fall on multiples of it, so 24h is
                  at midnight UTC.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: >-
                    must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                    there is no unit for days
                  rule: >-
                    self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                    duration('10s')
              keep:
                description: >-
                  How many of the newest to keep, of each volume that the claim has had. Older
                  ones are deleted once they are not locked.
                format: int32
                maximum: 1000.0
                minimum: 1.0
                type: integer
              lockFor:
                description: How long to lock each snapshot for, such as 168h.
                maxLength: 32
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: >-
                    must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                    there is no unit for days
                  rule: >-
                    self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                    duration('10s')
            required:
            - claimName
            - interval
            - keep
            type: object
            x-kubernetes-validations:
            - message: claimName is immutable
              rule: self.claimName == oldSelf.claimName
          status:
            default:
              observedGeneration: -1
            nullable: true
            properties:
              conditions:
                default: []
                description: "Ready: the latest snapshot has been taken."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              lastScheduleTime:
                description: When a Snapshot was last asked for.
                format: date-time
                nullable: true
                type: string
              lastSnapshotTime:
                description: When the newest that is kept was taken.
                format: date-time
                nullable: true
                type: string
              observedGeneration:
                description: >-
                  The metadata.generation that this status is about, or -1 until the operator has
                  seen the object.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: SnapshotSchedule
        type: object
        x-kubernetes-validations:
        - message: the name must have at most 40 characters, since it begins the names of Snapshots
          rule: size(self.metadata.name) <= 40
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    millrace.dev/version: "0.1.0"
  name: volumegrants.storage.millrace.dev
spec:
  group: storage.millrace.dev
  names:
    categories:
    - millrace
    kind: VolumeGrant
    plural: volumegrants
    singular: volumegrant
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.claimName
      name: Claim
      type: string
    - jsonPath: .spec.path
      name: Path
      type: string
    - jsonPath: .spec.writable
      name: Writable
      type: boolean
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Lets other namespaces mount a claim, or one folder of it. Deleting it takes
          that back from running pods too.
        properties:
          spec:
            description: What is offered, and to whom.
            properties:
              claimName:
                description: The PersistentVolumeClaim, in this namespace. Immutable.
                maxLength: 253
                minLength: 1
                type: string
              namespaces:
                description: The namespaces that may use it, through a SharedVolume of their own; "*" is all.
                items:
                  pattern: ^(\*|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)$
                  type: string
                maxItems: 128
                minItems: 1
                type: array
              path:
                description: The folder to offer, from the volume's root. All of the volume by default.
                maxLength: 4096
                type: string
              writable:
                default: false
                description: >-
                  Whether they may change the files. What they write counts against this claim's
                  size.
                type: boolean
            required:
            - claimName
            - namespaces
            type: object
            x-kubernetes-validations:
            - message: claimName is immutable
              rule: self.claimName == oldSelf.claimName
          status:
            default:
              observedGeneration: -1
            nullable: true
            properties:
              conditions:
                default: []
                description: "Ready: pods can mount the folder."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              observedGeneration:
                description: >-
                  The metadata.generation that this status is about, or -1 until the operator has
                  seen the object.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: VolumeGrant
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    millrace.dev/version: "0.1.0"
  name: sharedvolumes.storage.millrace.dev
spec:
  group: storage.millrace.dev
  names:
    categories:
    - millrace
    kind: SharedVolume
    plural: sharedvolumes
    singular: sharedvolume
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.grant.namespace
      name: From
      type: string
    - jsonPath: .spec.grant.name
      name: Grant
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Another namespace's volume, or one folder of it, with a PersistentVolumeClaim
          of the same name.
        properties:
          spec:
            description: Which offer to take up.
            properties:
              grant:
                description: A VolumeGrant that lists this namespace. Immutable.
                properties:
                  name:
                    description: The VolumeGrant's name.
                    maxLength: 253
                    minLength: 1
                    type: string
                  namespace:
                    description: The namespace of the volume's owner.
                    maxLength: 63
                    minLength: 1
                    type: string
                required:
                - name
                - namespace
                type: object
            required:
            - grant
            type: object
            x-kubernetes-validations:
            - message: grant is immutable
              rule: self.grant == oldSelf.grant
          status:
            default:
              observedGeneration: -1
            nullable: true
            properties:
              conditions:
                default: []
                description: "Ready: pods can mount the folder."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              observedGeneration:
                description: >-
                  The metadata.generation that this status is about, or -1 until the operator has
                  seen the object.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: SharedVolume
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    millrace.dev/version: "0.1.0"
  name: backups.storage.millrace.dev
spec:
  group: storage.millrace.dev
  names:
    categories:
    - millrace
    kind: Backup
    plural: backups
    singular: backup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.bucket.url
      name: Bucket
      type: string
    - jsonPath: .spec.interval
      name: Interval
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.lastBackupTime
      name: Last-good
      type: date
    - jsonPath: .status.sent
      name: Sent
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Sends a claim or a Dataset to an S3 bucket at regular times, encrypted, and
          only what has changed.
        properties:
          spec:
            description: What to back up, where to, and how often.
            properties:
              bucket:
                description: Where the backups go. Each Backup needs a prefix of its own.
                properties:
                  endpoint:
                    description: The server, such as https://s3.example.com. AWS by default.
                    maxLength: 2048
                    nullable: true
                    pattern: ^https?://[^/]
                    type: string
                  region:
                    description: The bucket's region; us-east-1 by default.
                    maxLength: 64
                    nullable: true
                    type: string
                  secretName:
                    description: >-
                      A Secret in this namespace, with MILLRACE_BACKUP_KEY, AWS_ACCESS_KEY_ID,
                      AWS_SECRET_ACCESS_KEY and, unless a public authority vouches for the server, ca.crt.
                    maxLength: 253
                    minLength: 1
                    type: string
                  url:
                    description: s3://bucket/prefix/.
                    maxLength: 2048
                    pattern: ^s3://[^/]
                    type: string
                required:
                - secretName
                - url
                type: object
              claimName:
                description: The PersistentVolumeClaim to back up, in this namespace. Immutable.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              dataset:
                description: The Dataset whose newest revision to back up, in this namespace. Immutable.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              interval:
                description: >-
                  The time between backups, such as 24h. They fall on multiples of it, so 24h is
                  at midnight UTC.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: >-
                    must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                    there is no unit for days
                  rule: >-
                    self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                    duration('10s')
              keep:
                description: >-
                  How many of the newest backups to keep in the bucket. Older ones are pruned
                  once they are not locked.
                format: int32
                maximum: 1000.0
                minimum: 1.0
                type: integer
              lockFor:
                description: >-
                  How long S3 Object Lock keeps each backup, in compliance mode, such as 720h.
                  The bucket must have Object Lock.
                maxLength: 32
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: >-
                    must be a duration of at least 10s and at most 100 years, such as 30m or 24h;
                    there is no unit for days
                  rule: >-
                    self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >=
                    duration('10s')
            required:
            - bucket
            - interval
            - keep
            type: object
            x-kubernetes-validations:
            - message: set exactly one of claimName and dataset
              rule: has(self.claimName) != has(self.dataset)
            - message: "claimName, dataset and bucket.url are immutable: make another Backup"
              rule: "(has(self.claimName) ? has(oldSelf.claimName) && self.claimName == oldSelf.claimName : has(self.dataset) && has(oldSelf.dataset) && self.dataset == oldSelf.dataset) && self.bucket.url == oldSelf.bucket.url"
          status:
            default:
              observedGeneration: -1
            nullable: true
            properties:
              conditions:
                default: []
                description: "Ready: the latest backup is in the bucket, and has been read back."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              lastBackup:
                description: Its name in the bucket, as a Restore takes it.
                nullable: true
                type: string
              lastBackupTime:
                description: The moment that the last good backup is of.
                format: date-time
                nullable: true
                type: string
              lastSource:
                description: The Snapshot, or the Dataset's revision, that it is of.
                nullable: true
                type: string
              observedGeneration:
                description: >-
                  The metadata.generation that this status is about, or -1 until the operator has
                  seen the object.
                format: int64
                nullable: true
                type: integer
              sent:
                description: How much it sent.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Backup
        type: object
        x-kubernetes-validations:
        - message: the name must have at most 40 characters, since it begins the names of Snapshots
          rule: size(self.metadata.name) <= 40
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    millrace.dev/version: "0.1.0"
  name: restores.storage.millrace.dev
spec:
  group: storage.millrace.dev
  names:
    categories:
    - millrace
    kind: Restore
    plural: restores
    singular: restore
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.bucket.url
      name: Bucket
      type: string
    - jsonPath: .spec.backup
      name: Backup
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A backup in an S3 bucket. A new claim that names this in its dataSourceRef
          starts with the backup's files.
        properties:
          spec:
            description: Which backup to bring back.
            properties:
              backup:
                description: A name that `millrace offsite list` shows. The newest by default.
                maxLength: 64
                minLength: 1
                nullable: true
                type: string
              bucket:
                description: Where the backups are.
                properties:
                  endpoint:
                    description: The server, such as https://s3.example.com. AWS by default.
                    maxLength: 2048
                    nullable: true
                    pattern: ^https?://[^/]
                    type: string
                  region:
                    description: The bucket's region; us-east-1 by default.
                    maxLength: 64
                    nullable: true
                    type: string
                  secretName:
                    description: >-
                      A Secret in this namespace, with MILLRACE_BACKUP_KEY, AWS_ACCESS_KEY_ID,
                      AWS_SECRET_ACCESS_KEY and, unless a public authority vouches for the server, ca.crt.
                    maxLength: 253
                    minLength: 1
                    type: string
                  url:
                    description: s3://bucket/prefix/.
                    maxLength: 2048
                    pattern: ^s3://[^/]
                    type: string
                required:
                - secretName
                - url
                type: object
            required:
            - bucket
            type: object
        required:
        - spec
        title: Restore
        type: object
    served: true
    storage: true

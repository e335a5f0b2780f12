# Millrace's alerts. A plain Prometheus loads this file as it is.
groups:
  - name: millrace
    rules:
      - alert: MillraceDataUnavailable
        expr: |
          max by (storage_cluster) (millrace_pool_health{health="Unavailable"}) == 1
          or max by (storage_cluster) (millrace_cluster_condition{condition="Ready", reason=~"DataUnavailable|MetadataUnavailable|NoQuorum|PodFailing|PoolReplaced|PoolStopped|RestoreNeeded"}) == 0
          or (count by (storage_cluster) (millrace_storage_drives) unless count by (storage_cluster) (millrace_pool_health))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Some or all data in {{ $labels.storage_cluster }} cannot be read."
          runbook_url: docs/runbooks.md#millracedataunavailable
      - alert: MillraceWritesFailing
        expr: max by (storage_cluster) (millrace_pool_writable) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Writes to {{ $labels.storage_cluster }} fail."
          runbook_url: docs/runbooks.md#millracewritesfailing
      - alert: MillraceNodeLeaving
        expr: max by (storage_cluster) (millrace_cluster_condition{condition="NodesEmptied"}) == 0
        labels: {severity: warning}
        annotations:
          summary: "A node that is being removed still has data of {{ $labels.storage_cluster }}."
          runbook_url: docs/runbooks.md#millracenodeleaving
      - alert: MillraceRedundancyReduced
        expr: |
          max by (storage_cluster) (millrace_pool_health{health="Degraded"}) == 1
          or max by (storage_cluster) (millrace_cluster_condition{condition="Healthy", reason="Degraded"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.storage_cluster }} can survive fewer failures than it should."
          runbook_url: docs/runbooks.md#millraceredundancyreduced
      - alert: MillraceNoRedundancyLeft
        expr: |
          max by (storage_cluster) (millrace_pool_can_lose) == 0
          and max by (storage_cluster) (millrace_pool_health{health="Degraded"}) == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "One more failure in {{ $labels.storage_cluster }} would lose data."
          runbook_url: docs/runbooks.md#millracenoredundancyleft
      - alert: MillraceStorageNodeDown
        expr: count by (storage_cluster, drive_node) (millrace_pool_troubled_drive{state="Away"})
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The storage node {{ $labels.drive_node }} of {{ $labels.storage_cluster }} is down."
          runbook_url: docs/runbooks.md#millracestoragenodedown
      - alert: MillraceDriveFailed
        expr: max by (storage_cluster, drive_node, drive) (millrace_pool_troubled_drive{state=~"Lost|Retired"})
        labels: {severity: warning}
        annotations:
          summary: "The drive {{ $labels.drive }} on {{ $labels.drive_node }} has failed."
          runbook_url: docs/runbooks.md#millracedrivefailed
      - alert: MillraceDriveSlow
        expr: max by (storage_cluster, drive_node, drive) (millrace_pool_troubled_drive{state="Slow"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The drive {{ $labels.drive }} on {{ $labels.drive_node }} is slow."
          runbook_url: docs/runbooks.md#millracedriveslow
      - alert: MillraceDriveWearingOut
        expr: |
          max by (storage_cluster, node, drive) (
            millrace_nvme_wear_ratio >= 0.9 or millrace_nvme_critical_warning > 0 or increase(millrace_nvme_media_errors_total[1d]) > 0
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The drive {{ $labels.drive }} on {{ $labels.node }} is worn, hot or has new media errors."
          runbook_url: docs/runbooks.md#millracedrivewearingout
      - alert: MillraceRebuildStalled
        expr: |
          max by (storage_cluster) (millrace_pool_repair_stalled) == 1
          or (
            max by (storage_cluster) (millrace_pool_moves{purpose="Rebuild"}) > 0
            unless sum by (storage_cluster) (rate(millrace_storage_rebuilt_bytes_total[5m])) > 0
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A rebuild or a drain in {{ $labels.storage_cluster }} is not advancing."
          runbook_url: docs/runbooks.md#millracerebuildstalled
      - alert: MillracePoolNearlyFull
        expr: max by (storage_cluster) (millrace_pool_free_bytes / millrace_pool_usable_bytes) < 0.15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.storage_cluster }} has less than 15% free."
          runbook_url: docs/runbooks.md#millracepoolnearlyfull
      - alert: MillraceVolumeNearlyFull
        expr: max by (storage_cluster, volume) (millrace_volume_used_bytes / millrace_volume_quota_bytes) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The volume {{ $labels.volume }} is over 90% full."
          runbook_url: docs/runbooks.md#millracevolumenearlyfull
      - alert: MillraceMetadataNearlyFull
        expr: max by (storage_cluster) (millrace_engine_used_bytes / millrace_engine_limit_bytes) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.storage_cluster }} will soon take no new files."
          runbook_url: docs/runbooks.md#millracemetadatanearlyfull
      - alert: MillraceMetadataBackupStale
        expr: time() - max by (storage_cluster) (millrace_pool_backup_time_seconds) > 93600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The metadata of {{ $labels.storage_cluster }} has had no full backup for 26 hours."
          runbook_url: docs/runbooks.md#millracemetadatabackupstale
      - alert: MillraceMetadataLogBehind
        expr: max by (storage_cluster) (millrace_pool_backup_current) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The drives of {{ $labels.storage_cluster }} are not logging its metadata's changes."
          runbook_url: docs/runbooks.md#millracemetadatalogbehind
      - alert: MillraceMountUnresponsive
        expr: |
          max by (storage_cluster, node) (millrace_mount_oldest_request_seconds) > 30
          or max by (storage_cluster, node) (millrace_csi_unserved_mounts) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Mounts on {{ $labels.node }} do not answer."
          runbook_url: docs/runbooks.md#millracemountunresponsive
      - alert: MillraceIOErrors
        expr: sum by (storage_cluster, node) (increase(millrace_fuse_io_errors_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Pods on {{ $labels.node }} have been given I/O errors."
          runbook_url: docs/runbooks.md#millraceioerrors
      - alert: MillraceImportFailing
        expr: max by (dataset_namespace, dataset) (millrace_dataset_condition{reason=~"ImportFailed|RefreshFailed"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The Dataset {{ $labels.dataset_namespace }}/{{ $labels.dataset }} cannot be imported or refreshed."
          runbook_url: docs/runbooks.md#millraceimportfailing
      - alert: MillracePinnedDatasetNotWarm
        expr: |
          max by (dataset_namespace, dataset) (millrace_dataset_condition{condition="Warm", reason!~"NotReady|NoNodes"}) == 0
          and on (dataset_namespace, dataset) millrace_dataset_pinned
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The pinned Dataset {{ $labels.dataset_namespace }}/{{ $labels.dataset }} is not on all of its nodes."
          runbook_url: docs/runbooks.md#millracepinneddatasetnotwarm
      - alert: MillraceFellBackToTCP
        expr: max by (storage_cluster, node) (millrace_transport_fallbacks) > 0 and on (node) millrace_rdma_port_up
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has an RDMA device, and reaches storage over TCP."
          runbook_url: docs/runbooks.md#millracefellbacktotcp
      - alert: MillraceRDMAPortErrors
        expr: max by (node, device, port) (rate(millrace_rdma_port_errors_total[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The RDMA port {{ $labels.device }}/{{ $labels.port }} on {{ $labels.node }} keeps counting errors."
          runbook_url: docs/runbooks.md#millracerdmaporterrors
      - alert: MillraceSlowCheckpointWrites
        expr: |
          (
            (sum by (storage_cluster, volume, workload_namespace, workload_pod) (increase(millrace_mount_request_bytes_sum{operation="write"}[30m])) > 268435456)
            / sum by (storage_cluster, volume, workload_namespace, workload_pod) (increase(millrace_mount_waiting_seconds_total[30m]))
          ) < 104857600
          and sum by (storage_cluster, volume, workload_namespace, workload_pod) (increase(millrace_mount_request_seconds_sum{operation=~"write|sync"}[30m])) > 60
          and (
            sum by (storage_cluster, volume, workload_namespace, workload_pod) (increase(millrace_mount_request_seconds_sum{operation=~"write|sync"}[30m]))
            > sum by (storage_cluster, volume, workload_namespace, workload_pod) (increase(millrace_mount_request_seconds_sum[30m])) / 2
          )
          unless sum by (storage_cluster, volume, workload_namespace, workload_pod) (increase(millrace_mount_throttled_seconds_total[30m])) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The pod {{ $labels.workload_namespace }}/{{ $labels.workload_pod }} waits long for its writes to {{ $labels.volume }}."
          runbook_url: docs/runbooks.md#millraceslowcheckpointwrites
      - alert: MillraceLocalTierBacklog
        expr: max by (storage_cluster, node) (millrace_local_tier_oldest_seconds) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A file has been only on {{ $labels.node }} for over half an hour."
          runbook_url: docs/runbooks.md#millracelocaltierbacklog
      - alert: MillraceArchiveFailing
        expr: sum by (storage_cluster) (increase(millrace_archive_failures_total[3h])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.storage_cluster }} cannot move unused files to its archive."
          runbook_url: docs/runbooks.md#millracearchivefailing
      - alert: MillraceProtectionLate
        expr: >-
          max by (kind, workload_namespace, name) (millrace_protection_age_seconds)
          > 2 * max by (kind, workload_namespace, name) (millrace_protection_interval_seconds)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.kind }} {{ $labels.workload_namespace }}/{{ $labels.name }} has made no good copy for two intervals."
          runbook_url: docs/runbooks.md#millraceprotectionlate
      - alert: MillraceOperatorDown
        expr: absent(millrace_operator_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No Millrace operator is leading."
          runbook_url: docs/runbooks.md#millraceoperatordown

# For `promtool test rules`. In each case all is well for an hour, and then goes wrong.
rule_files: [../charts/millrace/monitoring/rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_health{storage_cluster="fast",health="Unavailable"}', values: '0x60 1x60'}
    alert_rule_test:
      - {alertname: MillraceDataUnavailable, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceDataUnavailable
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "critical"}
            exp_annotations: {summary: "Some or all data in fast cannot be read.", runbook_url: "docs/runbooks.md#millracedataunavailable"}
  - interval: 1m
    input_series:
      - {series: 'millrace_cluster_condition{storage_cluster="fast",condition="Ready",reason="NoQuorum"}', values: '_x60 0x60'}
    alert_rule_test:
      - {alertname: MillraceDataUnavailable, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceDataUnavailable
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "critical"}
            exp_annotations: {summary: "Some or all data in fast cannot be read.", runbook_url: "docs/runbooks.md#millracedataunavailable"}
  - interval: 1m
    input_series:
      - {series: 'millrace_storage_drives{storage_cluster="fast",state="up"}', values: '1x60 1x60'}
      - {series: 'millrace_pool_health{storage_cluster="fast",health="Healthy"}', values: '1x60 stale'}
    alert_rule_test:
      - {alertname: MillraceDataUnavailable, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceDataUnavailable
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "critical"}
            exp_annotations: {summary: "Some or all data in fast cannot be read.", runbook_url: "docs/runbooks.md#millracedataunavailable"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_health{storage_cluster="fast",health="Degraded"}', values: '0x60 1x60'}
    alert_rule_test:
      - {alertname: MillraceRedundancyReduced, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceRedundancyReduced
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "fast can survive fewer failures than it should.", runbook_url: "docs/runbooks.md#millraceredundancyreduced"}
  - interval: 1m
    input_series:
      - {series: 'millrace_cluster_condition{storage_cluster="fast",condition="Healthy",reason="Degraded"}', values: '_x60 0x60'}
    alert_rule_test:
      - {alertname: MillraceRedundancyReduced, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceRedundancyReduced
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "fast can survive fewer failures than it should.", runbook_url: "docs/runbooks.md#millraceredundancyreduced"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_can_lose{storage_cluster="fast"}', values: '1x60 0x60'}
      - {series: 'millrace_pool_health{storage_cluster="fast",health="Degraded"}', values: '1x60 1x60'}
    alert_rule_test:
      - {alertname: MillraceNoRedundancyLeft, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceNoRedundancyLeft
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "critical"}
            exp_annotations: {summary: "One more failure in fast would lose data.", runbook_url: "docs/runbooks.md#millracenoredundancyleft"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_troubled_drive{storage_cluster="fast",drive_node="n",drive="d",state="Away"}', values: '_x60 1x60'}
    alert_rule_test:
      - {alertname: MillraceStorageNodeDown, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceStorageNodeDown
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", drive_node: "n", severity: "warning"}
            exp_annotations: {summary: "The storage node n of fast is down.", runbook_url: "docs/runbooks.md#millracestoragenodedown"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_troubled_drive{storage_cluster="fast",drive_node="n",drive="d",state="Lost"}', values: '_x60 1x60'}
      - {series: 'millrace_pool_troubled_drive{storage_cluster="fast",drive_node="n",drive="e",state="Drained"}', values: '1x60 1x60'}
    alert_rule_test:
      - {alertname: MillraceDriveFailed, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceDriveFailed
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", drive_node: "n", drive: "d", severity: "warning"}
            exp_annotations: {summary: "The drive d on n has failed.", runbook_url: "docs/runbooks.md#millracedrivefailed"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_troubled_drive{storage_cluster="fast",drive_node="n",drive="d",state="Slow"}', values: '_x60 1x60'}
    alert_rule_test:
      - {alertname: MillraceDriveSlow, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceDriveSlow
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", drive_node: "n", drive: "d", severity: "warning"}
            exp_annotations: {summary: "The drive d on n is slow.", runbook_url: "docs/runbooks.md#millracedriveslow"}
  - interval: 1m
    input_series:
      - {series: 'millrace_nvme_wear_ratio{storage_cluster="fast",node="n",drive="d"}', values: '0.5x60 0.95x60'}
    alert_rule_test:
      - {alertname: MillraceDriveWearingOut, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceDriveWearingOut
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", node: "n", drive: "d", severity: "warning"}
            exp_annotations: {summary: "The drive d on n is worn, hot or has new media errors.", runbook_url: "docs/runbooks.md#millracedrivewearingout"}
  - interval: 1m
    input_series:
      - {series: 'millrace_nvme_critical_warning{storage_cluster="fast",node="n",drive="d"}', values: '0x60 2x60'}
    alert_rule_test:
      - {alertname: MillraceDriveWearingOut, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceDriveWearingOut
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", node: "n", drive: "d", severity: "warning"}
            exp_annotations: {summary: "The drive d on n is worn, hot or has new media errors.", runbook_url: "docs/runbooks.md#millracedrivewearingout"}
  - interval: 1m
    input_series:
      - {series: 'millrace_nvme_media_errors_total{storage_cluster="fast",node="n",drive="d"}', values: '3x60 4x60'}
    alert_rule_test:
      - {alertname: MillraceDriveWearingOut, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceDriveWearingOut
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", node: "n", drive: "d", severity: "warning"}
            exp_annotations: {summary: "The drive d on n is worn, hot or has new media errors.", runbook_url: "docs/runbooks.md#millracedrivewearingout"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_repair_stalled{storage_cluster="fast"}', values: '0x60 1x60'}
    alert_rule_test:
      - {alertname: MillraceRebuildStalled, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceRebuildStalled
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "A rebuild or a drain in fast is not advancing.", runbook_url: "docs/runbooks.md#millracerebuildstalled"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_moves{storage_cluster="fast",purpose="Rebuild"}', values: '2x60 2x60'}
      - {series: 'millrace_storage_rebuilt_bytes_total{storage_cluster="fast"}', values: '0+9x60 540x60'}
    alert_rule_test:
      - {alertname: MillraceRebuildStalled, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceRebuildStalled
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "A rebuild or a drain in fast is not advancing.", runbook_url: "docs/runbooks.md#millracerebuildstalled"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_free_bytes{storage_cluster="fast"}', values: '20x60 10x60'}
      - {series: 'millrace_pool_usable_bytes{storage_cluster="fast"}', values: '100x60 100x60'}
    alert_rule_test:
      - {alertname: MillracePoolNearlyFull, eval_time: 58m, exp_alerts: []}
      - alertname: MillracePoolNearlyFull
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "fast has less than 15% free.", runbook_url: "docs/runbooks.md#millracepoolnearlyfull"}
  - interval: 1m
    input_series:
      - {series: 'millrace_volume_used_bytes{storage_cluster="fast",volume="v"}', values: '80x60 95x60'}
      - {series: 'millrace_volume_quota_bytes{storage_cluster="fast",volume="v"}', values: '100x60 100x60'}
    alert_rule_test:
      - {alertname: MillraceVolumeNearlyFull, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceVolumeNearlyFull
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", volume: "v", severity: "warning"}
            exp_annotations: {summary: "The volume v is over 90% full.", runbook_url: "docs/runbooks.md#millracevolumenearlyfull"}
  - interval: 1m
    input_series:
      - {series: 'millrace_engine_used_bytes{storage_cluster="fast"}', values: '70x60 85x60'}
      - {series: 'millrace_engine_limit_bytes{storage_cluster="fast"}', values: '100x60 100x60'}
    alert_rule_test:
      - {alertname: MillraceMetadataNearlyFull, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceMetadataNearlyFull
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "fast will soon take no new files.", runbook_url: "docs/runbooks.md#millracemetadatanearlyfull"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_backup_time_seconds{storage_cluster="fast"}', values: '0+60x60 -90000x60'}
    alert_rule_test:
      - {alertname: MillraceMetadataBackupStale, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceMetadataBackupStale
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "The metadata of fast has had no full backup for 26 hours.", runbook_url: "docs/runbooks.md#millracemetadatabackupstale"}
  - interval: 1m
    input_series:
      - {series: 'millrace_mount_oldest_request_seconds{storage_cluster="fast",volume="v",workload_namespace="ns",workload_pod="p",node="n"}', values: '2x60 90x60'}
    alert_rule_test:
      - {alertname: MillraceMountUnresponsive, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceMountUnresponsive
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", node: "n", severity: "critical"}
            exp_annotations: {summary: "Mounts on n do not answer.", runbook_url: "docs/runbooks.md#millracemountunresponsive"}
  - interval: 1m
    input_series:
      - {series: 'millrace_csi_unserved_mounts{storage_cluster="fast",node="n"}', values: '0x60 3x60'}
    alert_rule_test:
      - {alertname: MillraceMountUnresponsive, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceMountUnresponsive
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", node: "n", severity: "critical"}
            exp_annotations: {summary: "Mounts on n do not answer.", runbook_url: "docs/runbooks.md#millracemountunresponsive"}
  - interval: 1m
    input_series:
      - {series: 'millrace_fuse_io_errors_total{storage_cluster="fast",node="n"}', values: '0x60 0+1x60'}
    alert_rule_test:
      - {alertname: MillraceIOErrors, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceIOErrors
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", node: "n", severity: "critical"}
            exp_annotations: {summary: "Pods on n have been given I/O errors.", runbook_url: "docs/runbooks.md#millraceioerrors"}
  - interval: 1m
    input_series:
      - {series: 'millrace_dataset_condition{dataset_namespace="ns",dataset="d",condition="UpToDate",reason="ImportFailed"}', values: '_x60 0x60'}
    alert_rule_test:
      - {alertname: MillraceImportFailing, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceImportFailing
        eval_time: 115m
        exp_alerts:
          - exp_labels: {dataset_namespace: "ns", dataset: "d", severity: "warning"}
            exp_annotations: {summary: "The Dataset ns/d cannot be imported or refreshed.", runbook_url: "docs/runbooks.md#millraceimportfailing"}
  - interval: 1m
    input_series:
      - {series: 'millrace_dataset_condition{dataset_namespace="ns",dataset="d",condition="UpToDate",reason="RefreshFailed"}', values: '_x60 0x60'}
    alert_rule_test:
      - {alertname: MillraceImportFailing, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceImportFailing
        eval_time: 115m
        exp_alerts:
          - exp_labels: {dataset_namespace: "ns", dataset: "d", severity: "warning"}
            exp_annotations: {summary: "The Dataset ns/d cannot be imported or refreshed.", runbook_url: "docs/runbooks.md#millraceimportfailing"}
  - interval: 1m
    input_series:
      - {series: 'millrace_dataset_condition{dataset_namespace="ns",dataset="d",condition="Warm",reason="CacheFull"}', values: '_x60 0x60'}
      - {series: 'millrace_dataset_pinned{dataset_namespace="ns",dataset="d"}', values: '1x60 1x60'}
      - {series: 'millrace_dataset_condition{dataset_namespace="ns",dataset="e",condition="Warm",reason="CacheFull"}', values: '0x60 0x60'}
    alert_rule_test:
      - {alertname: MillracePinnedDatasetNotWarm, eval_time: 58m, exp_alerts: []}
      - alertname: MillracePinnedDatasetNotWarm
        eval_time: 115m
        exp_alerts:
          - exp_labels: {dataset_namespace: "ns", dataset: "d", severity: "warning"}
            exp_annotations: {summary: "The pinned Dataset ns/d is not on all of its nodes.", runbook_url: "docs/runbooks.md#millracepinneddatasetnotwarm"}
  - interval: 1m
    input_series:
      - {series: 'millrace_transport_fallbacks{storage_cluster="fast",node="n"}', values: '0x60 2x60'}
      - {series: 'millrace_rdma_port_up{storage_cluster="fast",node="n"}', values: '1x60 1x60'}
      - {series: 'millrace_transport_fallbacks{storage_cluster="fast",node="cpu"}', values: '2x60 2x60'}
    alert_rule_test:
      - {alertname: MillraceFellBackToTCP, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceFellBackToTCP
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", node: "n", severity: "warning"}
            exp_annotations: {summary: "n has an RDMA device, and reaches storage over TCP.", runbook_url: "docs/runbooks.md#millracefellbacktotcp"}
  - interval: 1m
    input_series:
      - {series: 'millrace_rdma_port_errors_total{node="n",device="mlx5_0",port="1",counter="symbol_error"}', values: '0+1x60 100+600x60'}
    alert_rule_test:
      - {alertname: MillraceRDMAPortErrors, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceRDMAPortErrors
        eval_time: 115m
        exp_alerts:
          - exp_labels: {node: "n", device: "mlx5_0", port: "1", severity: "warning"}
            exp_annotations: {summary: "The RDMA port mlx5_0/1 on n keeps counting errors.", runbook_url: "docs/runbooks.md#millracerdmaporterrors"}
  - interval: 1m
    input_series:
      - {series: 'millrace_mount_request_bytes_sum{storage_cluster="fast",volume="v",workload_namespace="ns",workload_pod="p",operation="write"}', values: '0+9000000000x60 540000000000+500000000x60'}
      - {series: 'millrace_mount_waiting_seconds_total{storage_cluster="fast",volume="v",workload_namespace="ns",workload_pod="p"}', values: '0+30x60 1800+30x60'}
      - {series: 'millrace_mount_request_seconds_sum{storage_cluster="fast",volume="v",workload_namespace="ns",workload_pod="p",operation="sync"}', values: '0+30x60 1800+30x60'}
    alert_rule_test:
      - {alertname: MillraceSlowCheckpointWrites, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceSlowCheckpointWrites
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", volume: "v", workload_namespace: "ns", workload_pod: "p", severity: "warning"}
            exp_annotations: {summary: "The pod ns/p waits long for its writes to v.", runbook_url: "docs/runbooks.md#millraceslowcheckpointwrites"}
  - interval: 1m
    input_series:
      - {series: 'millrace_local_tier_oldest_seconds{storage_cluster="fast",node="n"}', values: '600x60 0+60x60'}
    alert_rule_test:
      - {alertname: MillraceLocalTierBacklog, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceLocalTierBacklog
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", node: "n", severity: "warning"}
            exp_annotations: {summary: "A file has been only on n for over half an hour.", runbook_url: "docs/runbooks.md#millracelocaltierbacklog"}
  - interval: 1m
    input_series:
      - {series: 'millrace_archive_failures_total{storage_cluster="fast",node="n"}', values: '0x20 1x40 2x10 3x50'}
    alert_rule_test:
      - {alertname: MillraceArchiveFailing, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceArchiveFailing
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "fast cannot move unused files to its archive.", runbook_url: "docs/runbooks.md#millracearchivefailing"}
  - interval: 1m
    input_series:
      - {series: 'millrace_operator_leader', values: '1x60 0x60'}
    alert_rule_test:
      - {alertname: MillraceOperatorDown, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceOperatorDown
        eval_time: 115m
        exp_alerts:
          - exp_labels: {severity: "warning"}
            exp_annotations: {summary: "No Millrace operator is leading.", runbook_url: "docs/runbooks.md#millraceoperatordown"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_writable{storage_cluster="fast"}', values: '1x60 0x60'}
    alert_rule_test:
      - {alertname: MillraceWritesFailing, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceWritesFailing
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "critical"}
            exp_annotations: {summary: "Writes to fast fail.", runbook_url: "docs/runbooks.md#millracewritesfailing"}
  - interval: 1m
    input_series:
      - {series: 'millrace_cluster_condition{storage_cluster="fast",condition="NodesEmptied",reason="Emptying"}', values: '_x60 0x60'}
    alert_rule_test:
      - {alertname: MillraceNodeLeaving, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceNodeLeaving
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "A node that is being removed still has data of fast.", runbook_url: "docs/runbooks.md#millracenodeleaving"}
  - interval: 1m
    input_series:
      - {series: 'millrace_pool_backup_current{storage_cluster="fast"}', values: '1x60 0x60'}
    alert_rule_test:
      - {alertname: MillraceMetadataLogBehind, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceMetadataLogBehind
        eval_time: 115m
        exp_alerts:
          - exp_labels: {storage_cluster: "fast", severity: "warning"}
            exp_annotations: {summary: "The drives of fast are not logging its metadata's changes.", runbook_url: "docs/runbooks.md#millracemetadatalogbehind"}
  - interval: 1m
    input_series:
      - {series: 'millrace_protection_age_seconds{kind="Backup",workload_namespace="vision",name="nightly"}', values: '3600+60x120'}
      - {series: 'millrace_protection_interval_seconds{kind="Backup",workload_namespace="vision",name="nightly"}', values: '3600x120'}
    alert_rule_test:
      - {alertname: MillraceProtectionLate, eval_time: 58m, exp_alerts: []}
      - alertname: MillraceProtectionLate
        eval_time: 115m
        exp_alerts:
          - exp_labels: {kind: "Backup", workload_namespace: "vision", name: "nightly", severity: "warning"}
            exp_annotations: {summary: "The Backup vision/nightly has made no good copy for two intervals.", runbook_url: "docs/runbooks.md#millraceprotectionlate"}

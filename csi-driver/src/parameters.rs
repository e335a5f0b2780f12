//! StorageClass parameters and volume capabilities, checked.

use std::collections::HashMap;

use csi_proto::v1::{
    VolumeCapability,
    volume_capability::{AccessType, access_mode::Mode},
};
use millrace_core::{layout::Protection, size};
use millrace_crds::Interval;
use millrace_handover::bind::Restrictions;
use millrace_protocol::{
    inode::Striping,
    volume::{Rates, Tiers, parse_local_tier, parse_stripe_count, parse_stripe_size},
};

use crate::error::Error;

#[derive(Debug, Default, PartialEq)]
pub struct Parameters {
    pub cluster: Option<String>,
    pub protection: Option<Protection>,
    pub striping: Striping,
    pub limits: Rates,
    pub tiers: Tiers,
}

impl Parameters {
    pub fn parse(given: &HashMap<String, String>) -> Result<Self, Error> {
        let mut parsed = Self::default();
        let invalid = |reason: String| Error::Invalid(format!("StorageClass parameters: {reason}"));
        for (key, value) in given {
            match key.as_str() {
                "cluster" => parsed.cluster = Some(value.clone()),
                "protection" => {
                    parsed.protection =
                        Some(value.parse::<Protection>().map_err(|error| invalid(error.to_string()))?)
                }
                "stripeCount" => parsed.striping.0 = Some(parse_stripe_count(value).map_err(invalid)?),
                "stripeSize" => parsed.striping.1 = Some(parse_stripe_size(value).map_err(invalid)?),
                "maxBandwidth" => {
                    let rate = size::parse(value).ok().filter(|rate| *rate >= 1 << 20);
                    let reason = || {
                        format!(
                            "maxBandwidth {value:?} must be bytes a second, at least 1Mi: write, for example, 500Mi"
                        )
                    };
                    parsed.limits.bytes_per_second = Some(rate.ok_or_else(|| invalid(reason()))?);
                }
                "maxIops" => {
                    let rate = value.parse().ok().filter(|rate| *rate >= 10);
                    let reason = || format!("maxIops {value:?} must be a whole number, at least 10");
                    parsed.limits.requests_per_second = Some(rate.ok_or_else(|| invalid(reason()))?);
                }
                "localTier" => {
                    parsed.tiers.local_bytes = Some(
                        parse_local_tier(value).map_err(|reason| invalid(format!("localTier {reason}")))?,
                    )
                }
                "archiveAfter" => {
                    let after = Interval(value.clone())
                        .duration()
                        .map_err(|reason| invalid(format!("archiveAfter {reason}")))?;
                    parsed.tiers.archive_after_s = Some(after.as_secs());
                }
                _ if key.starts_with("csi.storage.k8s.io/") => {}
                _ => {
                    return Err(invalid(format!(
                        "{key:?} is unknown; there are cluster, protection, stripeCount, stripeSize, maxBandwidth, maxIops, localTier and archiveAfter"
                    )));
                }
            }
        }
        Ok(parsed)
    }
}

pub struct Access {
    /// What the volume itself asks for, whatever the pod does.
    pub restrictions: Restrictions,
    pub group: Option<u32>,
    /// ReadWriteOncePod.
    pub is_exclusive: bool,
}

impl Access {
    pub fn parse(capability: &VolumeCapability) -> Result<Self, Error> {
        let mount = match capability.access_type.as_ref().ok_or(Error::Missing("access type"))? {
            AccessType::Mount(mount) => mount,
            AccessType::Block(_) => {
                return Err(Error::Invalid(
                    "Millrace has no block volumes: set volumeMode to Filesystem".into(),
                ));
            }
        };
        let is_read_only = match capability.access_mode.map(|access| access.mode()) {
            None | Some(Mode::Unknown) => return Err(Error::Missing("access mode")),
            Some(Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly) => true,
            Some(_) => false,
        };
        let mut restrictions = Restrictions { is_read_only, is_noexec: false };
        for option in mount.mount_flags.iter().flat_map(|flags| flags.split(',')) {
            match option {
                "ro" => restrictions.is_read_only = true,
                "noexec" => restrictions.is_noexec = true,
                // Every mount is like this anyway.
                "" | "rw" | "nosuid" | "nodev" | "noatime" | "nodiratime" => {}
                _ => {
                    return Err(Error::Invalid(format!(
                        "the mount option {option:?} is unknown: mountOptions can have ro and noexec"
                    )));
                }
            }
        }
        let group = Some(&mount.volume_mount_group).filter(|group| !group.is_empty());
        let group = group.map(|group| {
            group.parse().map_err(|_| Error::Invalid(format!("the mount group {group:?} is not a number")))
        });
        let is_exclusive =
            capability.access_mode.is_some_and(|access| access.mode() == Mode::SingleNodeSingleWriter);
        Ok(Self { restrictions, group: group.transpose()?, is_exclusive })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<Parameters, String> {
        Parameters::parse(&pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect())
            .map_err(|error| error.to_string())
    }

    #[test]
    fn parameters_are_parsed_and_mistakes_are_named() {
        let parsed = parse(&[
            ("protection", "8+2"),
            ("stripeCount", "4"),
            ("stripeSize", "256Ki"),
            ("maxBandwidth", "2Mi"),
            ("maxIops", "50"),
            ("localTier", "1Gi"),
            ("archiveAfter", "2h"),
            ("csi.storage.k8s.io/fstype", ""),
        ]);
        assert_eq!(
            parsed,
            Ok(Parameters {
                cluster: None,
                protection: "8+2".parse().ok(),
                striping: Striping(Some(4), Some(1 << 18)),
                limits: Rates { bytes_per_second: Some(2 << 20), requests_per_second: Some(50) },
                tiers: Tiers { local_bytes: Some(1 << 30), archive_after_s: Some(7200) },
            })
        );
        for (key, value) in [
            ("stripecount", "4"),
            ("stripeCount", "0"),
            ("stripeSize", "1M"),
            ("protection", "raid6"),
            ("maxBandwidth", "500"),
            ("maxBandwidth", "1 GB/s"),
            ("maxIops", "0"),
            ("localTier", "true"),
            ("archiveAfter", "30d"),
        ] {
            assert!(parse(&[(key, value)]).unwrap_err().contains(key));
        }
    }
}

//! The parameters of a StorageClass and of a VolumeAttributesClass, checked.

use std::collections::HashMap;

use millrace_core::{layout::Protection, size};
use millrace_crds::Interval;
use millrace_protocol::{
    inode::Striping,
    volume::{
        Modification, Rates, Setting, Tiers, VolumeSpec, parse_durability, parse_local_tier,
        parse_stripe_count, parse_stripe_size,
    },
};

use crate::error::Error;

const LEAST_BYTES_PER_SECOND: u64 = 1 << 20;
const LEAST_REQUESTS_PER_SECOND: u64 = 10;

type Parser = fn(&str) -> Result<u64, String>;

#[derive(Debug, Default, PartialEq)]
pub struct Parameters {
    /// The StorageCluster to make volumes in. It can be left out if there is only one.
    pub cluster: Option<String>,
    protection: Option<Protection>,
    striping: Striping,
    limits: Rates,
    tiers: Tiers,
}

impl Parameters {
    pub fn parse(given: &HashMap<String, String>) -> Result<Self, Error> {
        let mut parsed = Self::default();
        for (key, value) in given {
            parsed.set(key, value).map_err(|reason| Error::StorageClassParameter { reason })?;
        }
        Ok(parsed)
    }

    /// The specification of a volume of this class.
    pub fn volume_spec(self, name: &str, default_protection: Protection) -> VolumeSpec {
        let mut spec = VolumeSpec::new(name, self.protection.unwrap_or(default_protection));
        (spec.layout, spec.stripe_count) = spec.striped(self.striping);
        spec.limits = self.limits;
        spec.tiers = self.tiers;
        spec
    }

    /// Takes one parameter. The error is for the user, and names the parameter.
    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        match key {
            "cluster" => self.cluster = Some(value.into()),
            "protection" => {
                self.protection = Some(value.parse::<Protection>().map_err(|error| error.to_string())?)
            }
            "stripeCount" => self.striping.0 = Some(parse_stripe_count(value)?),
            "stripeSize" => self.striping.1 = Some(parse_stripe_size(value)?),
            "maxBandwidth" => self.limits.bytes_per_second = Some(parse_max_bandwidth(value)?),
            "maxIops" => self.limits.requests_per_second = Some(parse_max_iops(value)?),
            "durability" => self.tiers.durability = parse_durability(value)?,
            "localTier" => self.tiers.local_bytes = Some(parse_local_bytes(value)?),
            "archiveAfter" => self.tiers.archive_after_s = Some(parse_archive_after(value)?),
            _ if is_for_sidecars(key) => {}
            _ => {
                return Err(format!(
                    "{key:?} is unknown; there are cluster, protection, stripeCount, stripeSize, \
                     maxBandwidth, maxIops, durability, localTier and archiveAfter"
                ));
            }
        }
        Ok(())
    }
}

/// Whether a class's parameter is one that Kubernetes reserves for its sidecars. Millrace ignores those.
pub fn is_for_sidecars(key: &str) -> bool {
    key.starts_with("csi.storage.k8s.io/")
}

/// Reads a VolumeAttributesClass. What it leaves out stays as it is.
pub fn parse_modification(given: &HashMap<String, String>) -> Result<Modification, Error> {
    let mut parsed = Modification::default();
    for (key, value) in given.iter().filter(|(key, _)| !is_for_sidecars(key)) {
        let (setting, parse): (_, Parser) = match key.as_str() {
            "maxBandwidth" => (&mut parsed.bytes_per_second, parse_max_bandwidth),
            "maxIops" => (&mut parsed.requests_per_second, parse_max_iops),
            "localTier" => (&mut parsed.local_bytes, parse_local_bytes),
            "archiveAfter" => (&mut parsed.archive_after_s, parse_archive_after),
            _ => {
                let reason =
                    format!("{key:?} cannot change; maxBandwidth, maxIops, localTier and archiveAfter can");
                return Err(Error::AttributesClassParameter { reason });
            }
        };
        *setting = match value.as_str() {
            "none" => Setting::Removed,
            _ => Setting::To(parse(value).map_err(|reason| Error::AttributesClassParameter { reason })?),
        };
    }
    Ok(parsed)
}

fn parse_local_bytes(value: &str) -> Result<u64, String> {
    parse_local_tier(value).map_err(|reason| format!("localTier {reason}"))
}

fn parse_archive_after(value: &str) -> Result<u64, String> {
    Ok(Interval(value.into()).duration().map_err(|reason| format!("archiveAfter {reason}"))?.as_secs())
}

fn parse_max_bandwidth(value: &str) -> Result<u64, String> {
    match size::parse(value) {
        Ok(rate) if rate >= LEAST_BYTES_PER_SECOND => Ok(rate),
        _ => Err(format!(
            "maxBandwidth {value:?} must be bytes a second, at least 1Mi: write, for example, 500Mi"
        )),
    }
}

fn parse_max_iops(value: &str) -> Result<u64, String> {
    match value.parse() {
        Ok(rate) if rate >= LEAST_REQUESTS_PER_SECOND => Ok(rate),
        _ => Err(format!("maxIops {value:?} must be a whole number, at least {LEAST_REQUESTS_PER_SECOND}")),
    }
}

#[cfg(test)]
mod tests {
    use millrace_protocol::volume::Durability;

    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<Parameters, String> {
        Parameters::parse(&pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect())
            .map_err(|error| error.to_string())
    }

    #[test]
    fn an_attributes_class_sets_removes_and_leaves_alone() {
        let modification = |pairs: &[(&str, &str)]| {
            parse_modification(
                &pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            )
        };
        let class = [("maxBandwidth", "2Mi"), ("maxIops", "50"), ("archiveAfter", "1h")];
        let mut spec = parse(&class).unwrap().volume_spec("v", "2+1".parse().unwrap());
        let change = [("maxBandwidth", "none"), ("localTier", "1Gi"), ("archiveAfter", "none")];
        modification(&change).unwrap().apply_to(&mut spec);

        assert_eq!(spec.limits, Rates { bytes_per_second: None, requests_per_second: Some(50) });
        // The archive's index must go on covering a volume that may have files there.
        assert_eq!((spec.tiers.local_bytes, spec.tiers.archive_after_s), (Some(1 << 30), Some(u64::MAX)));
        for (key, value) in [("durability", "relaxed"), ("maxIops", "1")] {
            assert!(modification(&[(key, value)]).unwrap_err().to_string().contains(key));
        }
    }

    #[test]
    fn parameters_are_parsed_and_mistakes_are_named() {
        let parsed = parse(&[
            ("protection", "8+2"),
            ("stripeCount", "4"),
            ("stripeSize", "256Ki"),
            ("maxBandwidth", "2Mi"),
            ("maxIops", "50"),
            ("durability", "relaxed"),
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
                tiers: Tiers {
                    local_bytes: Some(1 << 30),
                    archive_after_s: Some(7200),
                    durability: Durability::Relaxed
                },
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
            ("durability", "ext4"),
            ("localTier", "true"),
            ("archiveAfter", "30d"),
        ] {
            assert!(parse(&[(key, value)]).unwrap_err().contains(key));
        }
    }
}

//! Between the CSI's capacities, in which zero stands for no limit, and the pool's quotas.

use csi_proto::v1::CapacityRange;
use millrace_protocol::volume::Usage;

use crate::error::Error;

/// A capacity range, checked.
pub struct QuotaRange {
    /// The quota to ask for: the least that is required, or else the most that is allowed, or else none.
    pub quota_bytes: Option<u64>,
    least_bytes: u64,
    most_bytes: u64,
}

impl QuotaRange {
    pub fn parse(range: Option<CapacityRange>) -> Result<Self, Error> {
        let range = range.unwrap_or_default();
        let required = parse_bound(range.required_bytes)?;
        let limit = parse_bound(range.limit_bytes)?;

        let least_bytes = required.unwrap_or(0);
        let most_bytes = limit.unwrap_or(u64::MAX);
        if least_bytes > most_bytes {
            return Err(Error::CapacityRange);
        }
        Ok(Self { quota_bytes: required.or(limit), least_bytes, most_bytes })
    }

    /// Whether a volume's quota is within the range. Having none is the largest quota of all.
    pub fn allows(&self, usage: Usage) -> bool {
        (self.least_bytes..=self.most_bytes).contains(&usage.quota_bytes.unwrap_or(u64::MAX))
    }
}

fn parse_bound(bytes: i64) -> Result<Option<u64>, Error> {
    match u64::try_from(bytes) {
        Ok(0) => Ok(None),
        Ok(bytes) => Ok(Some(bytes)),
        Err(_) => Err(Error::CapacityRange),
    }
}

/// The capacity to report for a volume.
pub fn capacity_bytes(usage: Usage) -> i64 {
    usage.quota_bytes.unwrap_or(0) as i64
}

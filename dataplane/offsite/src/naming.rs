//! Backups' names. Their order is that of the moments that the backups are of, whenever those were sent.

use anyhow::{Result, ensure};
use millrace_core::clock::{date, unix_seconds};

/// How far ahead of this machine's clock the pool's may be.
const SKEW_S: u64 = 60;
const LAST_NUMBER: u32 = 999;

fn second(time_s: u64) -> String {
    date(time_s).replace([':', '-', 'Z'], "").replace('T', "-")
}

/// A name such as `20300131-235959-000-ebca`. It has the moment, a number among the backups of that second, and the
/// start of the run's name. `others` are in order.
pub fn name_for(time_s: u64, run: &str, others: &[String]) -> Result<String> {
    if let Some(newest) = others.last() {
        ensure!(
            *newest < second(unix_seconds().max(time_s) + SKEW_S),
            "the bucket has the backup {newest}, which is from the future: check this machine's clock"
        );
    }
    let start = format!("{}-", second(time_s));
    let numbers = others.iter().filter_map(|name| name.strip_prefix(&start)?.get(..3)?.parse::<u32>().ok());
    let number = numbers.max().map_or(0, |last| (last + 1).min(LAST_NUMBER));
    Ok(format!("{start}{number:03}-{run:.4}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_the_moment_and_then_the_sending() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut sent: Vec<(u64, String)> = Vec::new();
        let mut names = Vec::new();
        for _ in 0..200 {
            let time_s = 1_000_000 + random.u64(..20);
            let name = name_for(time_s, &format!("{:016x}", random.u64(..)), &names).unwrap();
            sent.push((time_s, name.clone()));
            names.push(name);
            names.sort();
        }
        sent.sort_by_key(|(time_s, _)| *time_s);
        assert!(sent.iter().map(|(_, name)| name).eq(&names));
    }

    #[test]
    fn a_backup_from_the_future_is_named() {
        let ahead = name_for(unix_seconds() + 3600, "abcd", &[]).unwrap();
        let error = name_for(unix_seconds(), "abcd", std::slice::from_ref(&ahead)).unwrap_err();
        assert!(error.to_string().contains(&ahead), "{error}");
    }
}

//! Parsers for the kinds of value that several flags take.

use std::time::Duration;

pub fn interval(text: &str) -> Result<Duration, String> {
    millrace_crds::Interval(text.into()).duration()
}

pub fn volume_name(name: &str) -> Result<String, &'static str> {
    let valid = (1..=253).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if valid { Ok(name.into()) } else { Err("use 1 to 253 letters, digits, dashes, dots and underscores") }
}

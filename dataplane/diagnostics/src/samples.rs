//! Reading samples from the OpenMetrics text that Millrace's processes export.

use nom_openmetrics::{Sample, parser};

/// The samples whose names begin with `prefix`.
///
/// Each line is parsed alone, since a label's line breaks are escaped. A line that is not understood, or a text that
/// was cut short, then costs only that sample.
pub fn parse<'a>(text: &'a str, prefix: &'a str) -> impl Iterator<Item = Sample<'a>> {
    text.split_inclusive('\n')
        .filter(move |line| line.starts_with(prefix))
        .filter_map(|line| parser::family(line).ok())
        .flat_map(|(_rest, family)| family.samples)
}

/// The value of one of a sample's labels. As in Prometheus, a missing label is an empty one.
pub fn label<'a>(sample: &'a Sample, name: &str) -> &'a str {
    sample.labels().iter().find(|label| label.name == name).map_or("", |label| &label.value)
}

//! Printing results, as text or as JSON.

use std::io::{ErrorKind, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Args)]
pub struct Output {
    /// The format
    #[arg(short = 'o', long = "output", value_enum, default_value_t = Format::Text)]
    pub format: Format,
}

impl Output {
    /// Prints `value` as JSON, or else what `text` returns.
    pub fn show(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        print(&match self.format {
            Format::Text => text(),
            Format::Json => serde_json::to_string_pretty(value)? + "\n",
        })
    }
}

/// Writes to standard output. A closed pipe, as in `| head`, is not an error.
pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => Ok(other?),
    }
}

/// Lays rows out in columns. A column that no row fills is left out.
pub fn table<const COLUMNS: usize>(
    header: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let is_used = |column: &usize| rows.len() == 1 || rows[1..].iter().any(|row| !row[*column].is_empty());
    let width =
        |column: usize| (column, rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0) + 3);
    let widths: Vec<_> = (0..COLUMNS).filter(is_used).map(width).collect();
    let line = |row: &[String; COLUMNS]| {
        let cells: String = widths.iter().map(|&(column, width)| format!("{:width$}", row[column])).collect();
        cells.trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A size as a cell of a table, which is empty if there is none.
pub fn bytes(count: Option<u64>) -> String {
    count.map(millrace_core::size::display).unwrap_or_default()
}

/// Says that a volume or a Dataset has gone to the trash, and what can be done with it there.
pub fn note_trashed(name: &str) {
    eprintln!(
        "{name} is in the trash: `millrace volume undelete` brings it back, and `purge` deletes it for good"
    );
}

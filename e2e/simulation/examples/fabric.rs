//! `make bench-model`: how much of its links one client fills on modelled hardware. It needs 16 GiB of memory.
//!
//! An argument, such as `2x200`, chooses the rows whose links are written so.

use millrace_core::sizes::Resources;
use millrace_simulation::fabric::{Costs, Measured, Outcome, Scenario, Sizing, run};

/// How often a byte of a file crosses the client's memory bus, if no cache spares it that. A read is written by the card,
/// summed, and copied twice. A write is copied twice, and read for its parity, which is written; then both are summed and
/// read by the card.
const READ_PASSES: f64 = 1.0 + 1.0 + 4.0;
const WRITE_PASSES: f64 = 4.0 + 1.5 + 2.0 * 1.5;

fn cell(Measured { link_share, bytes_per_second, cores }: Measured, passes: f64) -> String {
    let rate = bytes_per_second / 1e9;
    format!("{:.0}% | {rate:.0} | {cores:.0} | {:.0}", 100.0 * link_share, rate * passes)
}

fn main() {
    let chosen = std::env::args().nth(1);
    let costs = Costs::measure();
    println!("Measured on this machine: {costs:.0?}\n\nModelled, while the middle half of the bytes move:\n");
    println!(
        "| Links | Sizes | Streams | Write: of the links | GB/s | Cores | Memory, GB/s | Read: of the links | GB/s | Cores | Memory, GB/s |"
    );
    println!("{}|", "|---".repeat(11));
    for (links, gbit, cores, storage_nodes, gibibytes) in [(2, 200, 112, 8, 8), (8, 400, 256, 24, 32)] {
        let name = format!("{links}x{gbit}");
        if chosen.as_ref().is_some_and(|chosen| *chosen != name) {
            continue;
        }
        let client = Resources { cores, memory_bytes: 2 << 40, link_gbit: links * gbit, links, drives: 8 };
        let bytes = gibibytes << 30;
        for sizing in [Sizing::FromHardware, Sizing::Fixed] {
            for streams in [1, 64] {
                let Outcome { write, read } =
                    run(Scenario { client, storage_nodes, sizing, streams, bytes }, costs);
                println!(
                    "| {name} | {sizing:?} | {streams} | {} | {} |",
                    cell(write, WRITE_PASSES),
                    cell(read, READ_PASSES)
                );
            }
        }
    }
}

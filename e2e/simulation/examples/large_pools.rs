//! Prints what large pools send, on the simulated clock. Each argument is a number of nodes, with ten mounts for each.

use std::time::Duration;

use millrace_simulation::simulation::scale::{self, Figure, Phase, servers};

const DRIVE_BYTES: f64 = 30e12;
/// What a rebuild may take of one drive, and of its node's link.
const REBUILD_BYTES_PER_SECOND: f64 = 1e9;
const REBUILD_DELAY: Duration = Duration::from_mins(10);
const YEARLY_FAILURES: f64 = 0.01;

fn print_phase(name: &str, Phase { traffic, took }: Phase) {
    println!(
        "  {name}, {took:.1?}: {} engine requests of {} KiB, {} KiB of that written; {} messages of {} KiB",
        traffic.engine_requests,
        traffic.engine_bytes >> 10,
        traffic.engine_written_bytes >> 10,
        traffic.messages,
        traffic.message_bytes >> 10,
    );
}

fn print_figure(figure: Figure) {
    match figure {
        Figure::Idle(phase) => print_phase("idle", phase),
        Figure::Burst(phase) => print_phase("burst", phase),
        Figure::Settling(phase) => print_phase("after the burst", phase),
        Figure::Death(phase) => print_phase("a mount's death", phase),
        Figure::Restart(phase) => print_phase("restart", phase),
        Figure::Rebuild(phase, duties) => {
            print_phase("rebuild", phase);
            let time = duties.time(DRIVE_BYTES, REBUILD_BYTES_PER_SECOND);
            println!(
                "  {} drives rebuild 30 TB in {} min; the chance of loss is {:.0e} a year, and {:.1}% if three fail at once",
                duties.helpers,
                time.as_secs() / 60,
                duties.yearly_loss(REBUILD_DELAY + time, YEARLY_FAILURES),
                100.0 * duties.loss_at_once(),
            );
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [one, eight] = [1, 8].map(|parts| servers::measure(parts, 40_000, Duration::from_micros(200)));
    println!(
        "8 servers make {:.1} times the creates of one, and {:.1} times the lookups",
        eight.creates / one.creates,
        eight.lookups / one.lookups
    );

    for argument in std::env::args().skip(1) {
        let nodes = argument.parse()?;
        println!("{nodes} nodes and {} mounts", 10 * nodes);
        scale::measure(nodes, 10 * nodes, "8+2".parse()?, print_figure);
    }
    Ok(())
}

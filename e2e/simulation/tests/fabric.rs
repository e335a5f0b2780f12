//! The model of fast hardware, at a size that is quick. Its clock is simulated and its costs are given, so nothing here
//! depends on this machine's speed.
#![cfg(test)]

use std::time::Duration;

use millrace_core::sizes::Resources;
use millrace_simulation::fabric::{Costs, Scenario, Sizing, run};

#[test]
fn one_stream_fills_two_links_of_200_gbit_only_with_sizes_from_the_hardware() {
    let micros = Duration::from_micros;
    let costs = Costs {
        call: micros(30),
        small_request: micros(3),
        large_request: micros(6),
        copy: micros(120),
        checksum: micros(80),
        parity: micros(250),
    };
    let client = Resources { cores: 112, memory_bytes: 2 << 40, link_gbit: 400, links: 2, drives: 8 };
    let shares = |sizing| {
        let outcome = run(Scenario { client, storage_nodes: 8, sizing, streams: 1, bytes: 2 << 30 }, costs);
        [outcome.write.link_share, outcome.read.link_share]
    };
    let sized = shares(Sizing::FromHardware);
    let fixed = shares(Sizing::Fixed);
    assert!(sized.iter().all(|share| (0.9..1.0).contains(share)), "{sized:?}");
    assert!(fixed.iter().any(|share| *share < 0.85), "{fixed:?}");
}

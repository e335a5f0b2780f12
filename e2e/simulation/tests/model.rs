//! Two clients against the reference model. `MODEL_SEEDS=from..to` runs other seeds.
#![cfg(test)]

use millrace_simulation::model;

#[tokio::test(flavor = "multi_thread")]
async fn two_clients_agree_with_the_model() {
    let seeds = std::env::var("MODEL_SEEDS").unwrap_or("0..4".into());
    let (from, to) = seeds.split_once("..").unwrap();
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        model::run(seed).await;
    }
}

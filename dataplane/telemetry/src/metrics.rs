//! The process's metrics. Each is a static beside the code that it counts, and appears on first use.

use std::sync::{LazyLock, OnceLock};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter, family::Family, gauge, info::Info},
    registry::Registry,
};

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| {
    let mut registry = Registry::with_prefix("millrace");
    registry.register("build", "The running build", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
    Mutex::new(registry)
});

/// Label values are static, which bounds how many series there can be.
type Labels = Vec<(&'static str, &'static str)>;

pub struct Metric<M, const LABELS: usize> {
    name: &'static str,
    help: &'static str,
    labels: [&'static str; LABELS],
    family: OnceLock<Family<Labels, M>>,
}

pub type Counter<const LABELS: usize> = Metric<counter::Counter, LABELS>;
pub type Gauge<const LABELS: usize> = Metric<gauge::Gauge, LABELS>;

impl<M: Default + Clone, const LABELS: usize> Metric<M, LABELS>
where
    Family<Labels, M>: prometheus_client::registry::Metric,
{
    pub const fn new(name: &'static str, help: &'static str, labels: [&'static str; LABELS]) -> Self {
        Self { name, help, labels, family: OnceLock::new() }
    }

    pub fn with(&self, values: [&'static str; LABELS]) -> M {
        let family = self.family.get_or_init(|| {
            let family = Family::default();
            REGISTRY.lock().register(self.name, self.help, family.clone());
            family
        });
        family.get_or_create(&self.labels.into_iter().zip(values).collect()).clone()
    }
}

/// The value of a `result` label.
pub fn outcome<T, E>(result: &Result<T, E>) -> &'static str {
    if result.is_ok() { "ok" } else { "error" }
}

pub fn render() -> String {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &REGISTRY.lock()).expect("a String takes any text");
    text
}

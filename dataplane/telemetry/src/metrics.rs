//! The process's metrics. Each is a static beside the code that it counts, and appears on first use.
//! `docs/reference/metrics.md` is generated from those declarations.
//!
//! A label's value is static, or else its series ends with the thing that it names: see `scoped` and `replace`.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    ops::Deref,
    sync::{LazyLock, OnceLock, atomic::AtomicU64},
};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter, family::Family, gauge, histogram, info::Info},
    registry::Registry,
};

type Labels = Vec<(&'static str, Cow<'static, str>)>;

static IDENTITY: OnceLock<Labels> = OnceLock::new();
static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| {
    let labels = IDENTITY.get_or_init(Vec::new).iter().map(|(name, value)| ((*name).into(), value.clone()));
    let mut registry = Registry::with_prefix_and_labels("millrace", labels);
    registry.register("build", "The running build", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
    Mutex::new(registry)
});

/// Puts these labels on every series, so that rules need no relabelling. It must come before any metric is used.
pub fn identify(node: &str, cluster: Option<&str>) {
    let mut labels: Labels = vec![("node", node.to_owned().into())];
    if let Some(cluster) = cluster {
        labels.push(("storage_cluster", cluster.to_owned().into()));
    }
    let _ = IDENTITY.set(labels);
}

/// A family of series of type `M`, which differ in the values of `LABELS` labels.
pub struct Metric<M, const LABELS: usize> {
    name: &'static str,
    help: &'static str,
    labels: [&'static str; LABELS],
    make: fn() -> M,
    family: OnceLock<Family<Labels, M>>,
    /// How many [`Scoped`] handles each scoped series has.
    handles: Mutex<BTreeMap<Labels, usize>>,
}

// The types of single series.
pub type Count = counter::Counter;
pub type Sum = counter::Counter<f64, AtomicU64>;
pub type Level = gauge::Gauge<f64, AtomicU64>;
pub type Buckets = histogram::Histogram;

// The types of families, to declare as statics.
pub type Counter<const LABELS: usize> = Metric<Count, LABELS>;
/// A counter of what is not whole, such as seconds.
pub type Total<const LABELS: usize> = Metric<Sum, LABELS>;
pub type Gauge<const LABELS: usize> = Metric<Level, LABELS>;
pub type Histogram<const LABELS: usize> = Metric<Buckets, LABELS>;

/// A series that is exported for as long as it has a handle.
pub struct Scoped<M> {
    series: M,
    release: Box<dyn Fn() + Send + Sync>,
}

impl<M> Deref for Scoped<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.series
    }
}

impl<M> Drop for Scoped<M> {
    fn drop(&mut self) {
        (self.release)();
    }
}

impl<M: Clone, const LABELS: usize> Metric<M, LABELS>
where
    Family<Labels, M>: prometheus_client::registry::Metric,
{
    const fn of(
        name: &'static str,
        help: &'static str,
        labels: [&'static str; LABELS],
        make: fn() -> M,
    ) -> Self {
        Self { name, help, labels, make, family: OnceLock::new(), handles: Mutex::new(BTreeMap::new()) }
    }

    pub const fn new(name: &'static str, help: &'static str, labels: [&'static str; LABELS]) -> Self
    where
        M: Default,
    {
        Self::of(name, help, labels, M::default)
    }

    fn family(&self) -> &Family<Labels, M> {
        self.family.get_or_init(|| {
            let family = Family::new_with_constructor(self.make);
            REGISTRY.lock().register(self.name, self.help, family.clone());
            family
        })
    }

    fn labelled(&self, values: [impl Into<Cow<'static, str>>; LABELS]) -> Labels {
        self.labels.into_iter().zip(values.map(Into::into)).collect()
    }

    /// The series with these labels, which is exported from now on.
    pub fn with(&self, values: [&'static str; LABELS]) -> M {
        self.family().get_or_create_owned(&self.labelled(values))
    }

    /// The series with these labels, which ends when its last handle is dropped.
    pub fn scoped(&'static self, values: [&str; LABELS]) -> Scoped<M> {
        let labels = self.labelled(values.map(str::to_owned));
        let family = self.family();
        let mut handles = self.handles.lock();
        *handles.entry(labels.clone()).or_default() += 1;
        let series = family.get_or_create_owned(&labels);

        let release = move || {
            let mut handles = self.handles.lock();
            let Some(count) = handles.get_mut(&labels) else { return };
            *count -= 1;
            if *count == 0 {
                handles.remove(&labels);
                family.remove(&labels);
            }
        };
        Scoped { series, release: Box::new(release) }
    }
}

impl<const LABELS: usize> Gauge<LABELS> {
    /// Makes these the only series. No scrape sees part of the change.
    pub fn replace(&self, series: impl IntoIterator<Item = ([String; LABELS], f64)>) {
        let series = Vec::from_iter(series);
        let family = self.family();
        let _no_scrapes = REGISTRY.lock();
        family.clear();
        for (values, level) in series {
            family.get_or_create(&self.labelled(values)).set(level);
        }
    }
}

impl<const LABELS: usize> Histogram<LABELS> {
    /// A histogram of durations, from 100 µs to 10 s.
    pub const fn seconds(name: &'static str, help: &'static str, labels: [&'static str; LABELS]) -> Self {
        Self::of(name, help, labels, || {
            Buckets::new([1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0])
        })
    }

    /// A histogram of sizes, from 4 KiB to 1 MiB.
    pub const fn bytes(name: &'static str, help: &'static str, labels: [&'static str; LABELS]) -> Self {
        Self::of(name, help, labels, || Buckets::new([4096.0, 16384.0, 65536.0, 262_144.0, 1_048_576.0]))
    }
}

/// The value of a `result` label.
pub fn outcome<T, E>(result: &Result<T, E>) -> &'static str {
    if result.is_ok() { "ok" } else { "error" }
}

/// Every series, as OpenMetrics text.
pub fn render() -> String {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &REGISTRY.lock()).expect("a String takes any text");
    text
}

//! `millrace profile`: shows how a pod or a Job has used its storage lately, and what it could do better.

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use millrace_diagnostics::profile::{self, MAX_WINDOW_SECONDS, Question, Report, Scope};
use millrace_local::mount::pool_name;
use millrace_plugin::profile::Workload;

use crate::{
    options::location::{Location, REPORT_TIMEOUT},
    output::Output,
};

#[derive(Args)]
pub struct Profile {
    /// A running pod, or job/NAME for each running pod of a Job; or with --state, a mount's folder
    pod: String,
    /// The pod's namespace [default: the context's]
    #[arg(short, long, value_name = "NAME", conflicts_with = "state")]
    namespace: Option<String>,
    /// How many of the last seconds to report on, up to 3600
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u64).range(1..=MAX_WINDOW_SECONDS))]
    window: u64,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    location: Location,
}

impl Profile {
    async fn of_mount(&self) -> Result<Report> {
        let pool_name = pool_name(&*self.location.connect(REPORT_TIMEOUT).await?);
        let folder = std::fs::canonicalize(&self.pod)
            .with_context(|| format!("with --state, give a mount's folder: {}", self.pod))?;
        let question = Question { window_seconds: self.window, ..Question::default() };
        let activities = profile::gather(&pool_name, &question)?;
        let scope = Scope {
            pods: [folder.to_string_lossy().into_owned()].into(),
            job: activities.iter().map(|activity| activity.pod.clone()).collect(),
            ..Scope::default()
        };
        let report = Report::new(scope, activities);
        ensure!(
            !report.is_empty(),
            "{} is not the top folder of a running mount of this pool: `millrace top` lists them",
            self.pod
        );
        Ok(report)
    }

    async fn of_pod(&self) -> Result<Report> {
        ensure!(self.location.is_remote(), "run this where kubectl works, not in a pod");
        let cluster = self.location.cluster().await?;
        let namespace = self.namespace.as_deref().unwrap_or_default();
        millrace_plugin::profile::profile(&cluster, namespace, Workload::parse(&self.pod), self.window).await
    }

    pub async fn run(self) -> Result<()> {
        let report = if self.location.is_local() { self.of_mount().await? } else { self.of_pod().await? };
        self.output.show(&report, || report.to_string())
    }
}

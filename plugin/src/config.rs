//! Finding the API server and the user's credentials, by kubectl's rules.
//!
//! `kube` reads the files, and runs the credential plugins. This module covers the cases in which its own rules differ
//! from kubectl's, since a setup that works for kubectl must work for its plugin.

use std::{
    env,
    io::{self, IsTerminal},
    net::IpAddr,
    path::{Path, PathBuf},
};

use http::Uri;
use kube::{
    Config,
    config::{ExecInteractiveMode, KubeConfigOptions, Kubeconfig, KubeconfigError},
};

/// The text of a `KubeconfigError` includes its causes, so it is not given as a source too.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no kubeconfig: give --kubeconfig FILE, or set KUBECONFIG")]
    NoKubeconfig,
    #[error("the kubeconfig has no current context: give --context NAME")]
    NoCurrentContext,
    #[error("the kubeconfig has no context {0}: `kubectl config get-contexts` lists them")]
    NoSuchContext(String),
    /// The parser's own message quotes the file, which has secrets.
    #[error("the kubeconfig {} is not valid{}: correct it", .file.display(), at_line(*.line))]
    Malformed { file: PathBuf, line: Option<u64> },
    #[error("{0}")]
    Invalid(KubeconfigError),
}

fn at_line(line: Option<u64>) -> String {
    line.map(|line| format!(" at line {line}")).unwrap_or_default()
}

impl From<KubeconfigError> for Error {
    fn from(error: KubeconfigError) -> Self {
        match error {
            KubeconfigError::CurrentContextNotSet => Self::NoCurrentContext,
            KubeconfigError::LoadContext(name) => Self::NoSuchContext(name),
            other => Self::Invalid(other),
        }
    }
}

/// The files in `KUBECONFIG`, or else `~/.kube/config`.
fn usual_files() -> Vec<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    }
}

fn read(file: &Path) -> Result<Kubeconfig, Error> {
    Kubeconfig::read_from(file).map_err(|error| match error {
        KubeconfigError::Parse(error) => {
            Error::Malformed { file: file.into(), line: error.location().map(|location| location.line()) }
        }
        other => other.into(),
    })
}

/// Merges those of the files that exist. The first to set a value wins, and an empty current context sets nothing. A
/// file that may exist but cannot be read is an error, since the next file may name another cluster.
fn merge(files: &[PathBuf]) -> Result<Kubeconfig, Error> {
    let mut merged = Kubeconfig::default();
    for file in files.iter().filter(|file| file.try_exists().unwrap_or(true)) {
        let mut next = read(file)?;
        next.current_context.take_if(|name| name.is_empty());
        merged = merged.merge(next)?;
    }
    Ok(merged)
}

/// Whether the kubeconfig itself gives the context's cluster a proxy.
fn names_proxy(kubeconfig: &Kubeconfig, context: Option<&str>) -> bool {
    let proxy = || {
        let name = context.or(kubeconfig.current_context.as_deref())?;
        let context = kubeconfig.contexts.iter().find(|context| context.name == name)?.context.as_ref()?;
        let cluster = kubeconfig.clusters.iter().find(|cluster| cluster.name == context.cluster)?;
        cluster.cluster.as_ref()?.proxy_url.as_ref()
    };
    proxy().is_some_and(|url| !url.is_empty())
}

/// The proxy to use for `server`, given the one in `HTTPS_PROXY`. That is only for HTTPS, never for this machine, and
/// may leave out its scheme.
fn environment_proxy(proxy: Uri, server: &Uri) -> Option<Uri> {
    let host = server.host()?.trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    if is_loopback || server.scheme_str() != Some("https") {
        return None;
    }
    match proxy.scheme() {
        Some(_) => Some(proxy),
        None => format!("http://{proxy}").parse().ok(),
    }
}

async fn from_kubeconfig(kubeconfig: Kubeconfig, context: Option<&str>) -> Result<Config, Error> {
    let names_proxy = names_proxy(&kubeconfig, context);
    let options = KubeConfigOptions { context: context.map(String::from), ..KubeConfigOptions::default() };
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await?;
    if !names_proxy {
        config.proxy_url =
            config.proxy_url.take().and_then(|proxy| environment_proxy(proxy, &config.cluster_url));
    }
    if config.default_namespace.is_empty() {
        config.default_namespace = "default".into();
    }
    // A credential plugin that prompts would otherwise eat a script's input.
    if let Some(plugin) = &mut config.auth_info.exec
        && !io::stdin().is_terminal()
    {
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }
    Ok(config)
}

/// The ServiceAccount of the pod that this process runs in.
fn from_service_account() -> Result<Config, Error> {
    let mut config = Config::incluster().map_err(|_| Error::NoKubeconfig)?;
    if let Ok(namespace) = env::var("POD_NAMESPACE")
        && !namespace.is_empty()
    {
        config.default_namespace = namespace;
    }
    Ok(config)
}

/// Loads `file`, or else the usual files. A pod's ServiceAccount is used only if no context is set or asked for, so
/// that a mistake in a kubeconfig never sends a command to another cluster.
pub async fn load(file: Option<&Path>, context: Option<&str>) -> Result<Config, Error> {
    let context = context.filter(|name| !name.is_empty());
    let kubeconfig = match file {
        Some(file) => read(file)?,
        None => merge(&usual_files())?,
    };
    let is_unconfigured = kubeconfig.contexts.is_empty() && kubeconfig.current_context.is_none();
    if is_unconfigured && file.is_none() && context.is_none() {
        return from_service_account();
    }
    from_kubeconfig(kubeconfig, context).await
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLUSTERS: &str = r#"
current-context: ""
clusters:
- {name: direct, cluster: {server: "https://127.0.0.1:1"}}
"#;
    const CONTEXTS: &str = r#"
current-context: team
contexts:
- {name: team, context: {cluster: direct, namespace: research}}
- {name: plain, context: {cluster: direct, namespace: ""}}
"#;

    #[tokio::test]
    async fn files_are_merged_as_kubectl_merges_them() {
        let folder = tempfile::tempdir().unwrap();
        let files = ["absent", "clusters", "contexts"].map(|name| folder.path().join(name));
        std::fs::write(&files[1], CLUSTERS).unwrap();
        std::fs::write(&files[2], CONTEXTS).unwrap();
        let config = async |context| from_kubeconfig(merge(&files).unwrap(), context).await;

        assert_eq!(config(None).await.unwrap().default_namespace, "research");
        assert_eq!(config(Some("plain")).await.unwrap().default_namespace, "default");
        assert!(matches!(config(Some("absent")).await, Err(Error::NoSuchContext(_))));
        assert!(matches!(load(Some(&files[0]), None).await, Err(Error::Invalid(_))));
    }

    #[test]
    fn a_file_that_cannot_be_read_is_not_passed_over_and_is_never_quoted() {
        let folder = tempfile::tempdir().unwrap();
        let files = ["first", "contexts"].map(|name| folder.path().join(name));
        std::fs::write(&files[1], CONTEXTS).unwrap();
        // Even root cannot follow this link.
        std::os::unix::fs::symlink(&files[0], &files[0]).unwrap();
        assert!(matches!(merge(&files), Err(Error::Invalid(_))));

        std::fs::write(&files[1], "users:\n- name: a\n  user:\n    token: s3cret\n   : [\n").unwrap();
        let message = merge(&files[1..]).unwrap_err().to_string();
        assert!(message.contains("at line") && !message.contains("s3cret"), "{message}");
    }

    #[test]
    fn the_environments_proxy_is_for_https_to_other_machines() {
        let proxy =
            |server| environment_proxy(Uri::from_static("proxy.test:3128"), &Uri::from_static(server));
        assert_eq!(proxy("https://api.test:6443"), Some(Uri::from_static("http://proxy.test:3128")));
        for server in ["https://127.0.0.1:6443", "https://[::1]:6443", "https://localhost", "http://api.test"]
        {
            assert_eq!(proxy(server), None, "{server}");
        }
    }
}

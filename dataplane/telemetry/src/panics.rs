//! What a panic does to the process.

/// Makes a panic in any thread or task end the process. One that ended only a background task would leave a daemon
/// that keeps its lease and answers its probes, and does no work.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    /// It runs itself again, as the process that panics.
    #[tokio::test]
    async fn a_panic_in_a_background_task_ends_the_process() {
        const IS_CHILD: &str = "MILLRACE_TEST_PANIC";
        if std::env::var_os(IS_CHILD).is_some() {
            super::exit_on_panic();
            let _ = tokio::spawn(async { panic!("in the background") }).await;
            return;
        }
        let mut child = Command::new(std::env::current_exe().expect("the test has a path"));
        child.arg("a_panic_in_a_background_task").env(IS_CHILD, "1").stdout(Stdio::null());
        assert_eq!(child.status().ok().and_then(|status| status.code()), Some(101));
    }
}

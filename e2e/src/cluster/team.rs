//! A user who has Kubernetes' `edit` role in one namespace, and no other right.

use serde_json::Value;

use super::{
    commands::{expect_condition, try_apply, try_sh},
    namespace::Namespace,
};
use crate::shell::{eventually, must};

pub struct Team<'a>(pub &'a Namespace);

impl<'a> Team<'a> {
    pub fn of(here: &'a Namespace) -> Self {
        here.kubectl(&format!("create rolebinding team --clusterrole edit --user {}", here.0));
        let team = Self(here);
        eventually("the team has its rights", || {
            team.try_kubectl("auth can-i create snapshots.storage.millrace.dev").is_ok()
        });
        team
    }

    fn flags(&self) -> String {
        format!("-n {0} --as {0}", self.0.0)
    }

    pub fn try_apply(&self, object: &Value) -> Result<String, String> {
        try_apply(&self.flags(), object)
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        must(self.try_apply(object));
    }

    pub fn try_kubectl(&self, arguments: &str) -> Result<String, String> {
        try_sh(&format!("kubectl {} {arguments}", self.flags()))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        must(self.try_kubectl(arguments))
    }

    /// Waits until an object's conditions have this text.
    pub fn expect(&self, what: &str, text: &str) {
        expect_condition(&format!("{} {what}", self.flags()), text);
    }
}

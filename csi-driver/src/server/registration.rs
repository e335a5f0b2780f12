//! Registering with the kubelet. It finds a plugin by a socket that appears in its registry folder, and asks it what it is.

use std::sync::Arc;

use csi_proto::registration::*;
use tokio::sync::Notify;
use tonic::{Request, Response, Status};

pub struct Registration {
    /// The CSI socket, as the kubelet sees it.
    pub endpoint: String,
    /// Notified if the kubelet refuses the plugin. It tries again when the socket is made anew.
    pub refused: Arc<Notify>,
}

#[tonic::async_trait]
impl registration_server::Registration for Registration {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "CSIPlugin".into(),
            name: crate::DRIVER_NAME.into(),
            endpoint: self.endpoint.clone(),
            supported_versions: vec!["1.0.0".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        millrace_telemetry::set_ready(plugin_registered);
        if plugin_registered {
            tracing::info!("registered with the kubelet");
        } else {
            tracing::warn!(error, "the kubelet refused the registration");
            self.refused.notify_one();
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

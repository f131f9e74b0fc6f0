use std::{io, path::Path, time::Duration};

use anyhow::Context;
use http::{HeaderValue, Uri, header::USER_AGENT};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo},
};
use kube::{
    Client, Config,
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig},
};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tower::{BoxError, ServiceBuilder};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads the kubeconfig, or else the pod's credentials. `api_server` replaces their address.
pub async fn configure(
    kubeconfig: Option<&Path>,
    api_server: Option<Uri>,
) -> anyhow::Result<Config> {
    let mut config = match kubeconfig {
        Some(path) => {
            let read = async {
                let kubeconfig = Kubeconfig::read_from(path)?;
                Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await
            };
            read.await.with_context(|| format!("cannot use the kubeconfig {}", path.display()))?
        }
        None => match api_server {
            Some(_) => Config::incluster_dns(),
            None => Config::incluster_env(),
        }
        .context("no in-cluster credentials; outside a pod, give --kubeconfig or --manifests")?,
    };
    if let Some(url) = api_server {
        config.cluster_url = url;
    }
    let user_agent = concat!("nearside/", env!("CARGO_PKG_VERSION"));
    config.headers.push((USER_AGENT, HeaderValue::from_static(user_agent)));
    Ok(config)
}

/// kube's usual client, but on sockets of the given `SO_PRIORITY`.
pub fn client(config: &Config, priority: Option<u32>) -> anyhow::Result<Client> {
    let connector = tower::service_fn(move |url: Uri| {
        Box::pin(async move { connect(&url, priority).await.map(TokioIo::new) })
    });
    let connector = config.rustls_https_connector_with_connector(connector)?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, "default"))
}

async fn connect(url: &Uri, priority: Option<u32>) -> io::Result<TcpStream> {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 });
    let mut outcome = Err(io::Error::other(format!("{host} has no address")));
    for address in lookup_host((host, port)).await? {
        let attempt = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            let options = SockRef::from(&socket);
            priority.map_or(Ok(()), |priority| options.set_priority(priority))?;
            notice_a_dead_link(&options)?;
            tokio::time::timeout(CONNECT_TIMEOUT, socket.connect(address)).await?
        };
        outcome = attempt.await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// A quiet watch sends nothing, so only keepalives can tell that the uplink has dropped it.
fn notice_a_dead_link(socket: &SockRef) -> io::Result<()> {
    let [idle, interval, limit] = [30, 5, 45].map(Duration::from_secs);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(interval))?;
    socket.set_tcp_user_timeout(Some(limit))
}

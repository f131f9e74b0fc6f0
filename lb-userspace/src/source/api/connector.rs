//! Opens connections to the API server, directly or through a kubeconfig's `proxy-url`.

use std::{io, time::Duration};

use anyhow::{Context, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderValue, Uri};
use hyper_util::{
    client::legacy::connect::proxy::{SocksV5, Tunnel},
    rt::TokioIo,
};
use percent_encoding::percent_decode_str;
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    time::timeout,
};
use tower::ServiceExt;

/// The limit applies to each address of a host, and again to a proxy's handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Connector {
    proxy: Option<Proxy>,
    /// The `SO_PRIORITY` of each socket.
    priority: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
struct Proxy {
    protocol: ProxyProtocol,
    host: String,
    port: u16,
    /// The user name and the password.
    login: Option<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ProxyProtocol {
    HttpConnect,
    Socks5,
}

impl Connector {
    pub fn new(proxy_url: Option<&Uri>, priority: Option<u32>) -> anyhow::Result<Self> {
        let proxy = proxy_url.map(Proxy::parse).transpose();
        Ok(Self { proxy: proxy.context("cannot use the kubeconfig's proxy-url")?, priority })
    }

    pub async fn connect(self, server: Uri) -> io::Result<TokioIo<TcpStream>> {
        let Some(proxy @ Proxy { host, port, .. }) = &self.proxy else {
            let default_port = if server.scheme_str() == Some("http") { 80 } else { 443 };
            let port = server.port_u16().unwrap_or(default_port);
            return self.dial(server.host().unwrap_or_default(), port).await;
        };
        let tunnel = async {
            let stream = self.dial(host, *port).await?;
            timeout(CONNECT_TIMEOUT, proxy.open_tunnel(stream, server)).await?
        };
        tunnel.await.map_err(|error| io::Error::other(format!("proxy {host}:{port}: {error:#}")))
    }

    async fn dial(&self, host: &str, port: u16) -> io::Result<TokioIo<TcpStream>> {
        let host = host.trim_matches(['[', ']']);
        let mut outcome = Err(io::Error::other(format!("{host} has no address")));
        for address in lookup_host((host, port)).await? {
            let attempt = async {
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                if let Some(priority) = self.priority {
                    SockRef::from(&socket).set_priority(priority)?;
                }
                timeout(CONNECT_TIMEOUT, socket.connect(address)).await?
            };
            outcome = attempt.await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome.map(TokioIo::new)
    }
}

impl Proxy {
    /// The errors do not quote the URL, because it may hold a password.
    fn parse(url: &Uri) -> anyhow::Result<Self> {
        let (protocol, default_port) = match url.scheme_str() {
            Some("http") => (ProxyProtocol::HttpConnect, 80),
            // As in kubectl, the proxy resolves the server's name under either scheme.
            Some("socks5" | "socks5h") => (ProxyProtocol::Socks5, 1080),
            Some(other) => bail!("the scheme {other} is not supported; use http or socks5"),
            None => bail!("it must start with http:// or socks5://"),
        };
        let user_info = url.authority().and_then(|authority| authority.as_str().rsplit_once('@'));
        let login = user_info.map(|(login, _)| {
            let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            (decode(user), decode(password))
        });
        let host = url.host().filter(|host| !host.is_empty()).context("it names no host")?;
        Ok(Self {
            protocol,
            host: host.into(),
            port: url.port_u16().unwrap_or(default_port),
            login,
        })
    }

    /// Asks the proxy at the other end of `stream` to connect it to `server`.
    async fn open_tunnel(
        &self,
        stream: TokioIo<TcpStream>,
        server: Uri,
    ) -> anyhow::Result<TokioIo<TcpStream>> {
        // hyper's handshakes dial through a service, so they get one that is connected already.
        let mut stream = Some(stream);
        let connected = tower::service_fn(move |_: Uri| {
            std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
        });
        Ok(match self.protocol {
            ProxyProtocol::HttpConnect => {
                let mut tunnel = Tunnel::new(Uri::default(), connected);
                if let Some((user, password)) = &self.login {
                    let login = STANDARD.encode(format!("{user}:{password}"));
                    tunnel = tunnel.with_auth(HeaderValue::try_from(format!("Basic {login}"))?);
                }
                tunnel.oneshot(server).await?
            }
            ProxyProtocol::Socks5 => {
                let mut socks = SocksV5::new(Uri::default(), connected);
                if let Some((user, password)) = self.login.clone() {
                    socks = socks.with_auth(user, password);
                }
                socks.oneshot(server).await?
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_url_gives_the_protocol_the_address_and_the_decoded_login() {
        use ProxyProtocol::{HttpConnect, Socks5};
        for (url, protocol, host, port, login) in [
            ("http://proxy.test", HttpConnect, "proxy.test", 80, None),
            (
                "http://a%40b:c%3Ad:e@[fd00::1]:8/",
                HttpConnect,
                "[fd00::1]",
                8,
                Some(("a@b", "c:d:e")),
            ),
            ("socks5://192.0.2.1", Socks5, "192.0.2.1", 1080, None),
            ("socks5h://user@192.0.2.1:9", Socks5, "192.0.2.1", 9, Some(("user", ""))),
        ] {
            let login = login.map(|(user, password): (&str, &str)| (user.into(), password.into()));
            let wanted = Proxy { protocol, host: host.into(), port, login };
            assert_eq!(Proxy::parse(&url.parse().unwrap()).unwrap(), wanted);
        }
    }
}

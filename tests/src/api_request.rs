//! Reads an agent's API requests and forwards them, for the lab's API proxies.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::Arc,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::ApiServer;

#[derive(Clone, Debug)]
pub struct ApiRequest {
    pub method: String,
    /// The path and the query.
    pub target: String,
    headers: Vec<(String, String)>,
    body: Vec<u8>,
}

impl ApiRequest {
    pub(crate) fn get(target: &str) -> Self {
        Self { method: "GET".into(), target: target.into(), headers: Vec::new(), body: Vec::new() }
    }

    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap()
    }

    /// Whether this is a list request for `resource`, such as `services`.
    pub fn lists(&self, resource: &str) -> bool {
        self.target.contains(&format!("/{resource}?")) && !self.is_watch()
    }

    pub fn watches(&self, resource: &str) -> bool {
        self.target.contains(&format!("/{resource}?")) && self.is_watch()
    }

    pub fn is_watch(&self) -> bool {
        self.target.contains("watch=true")
    }

    pub fn resource(&self) -> &str {
        self.path().rsplit('/').next().unwrap()
    }

    /// Returns a query parameter, or an empty string if the request lacks it.
    pub fn parameter(&self, name: &str) -> String {
        let query = self.target.split_once('?').map_or("", |(_, query)| query);
        let found = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name);
        found.map(|(_, value)| value.into()).unwrap_or_default()
    }

    pub fn set_parameter(&mut self, name: &str, value: &str) {
        let prefix = format!("{name}=");
        let others = self.target.split('&').filter(|part| !part.starts_with(&prefix));
        self.target = format!("{}&{prefix}{value}", Vec::from_iter(others).join("&"));
    }

    /// Returns a header's value. `name` must be in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn set_header(&mut self, name: &str, value: &str) {
        self.headers.retain(|(key, _)| key != name);
        self.headers.push((name.into(), value.into()));
    }
}

/// A TLS client for forwarding requests to the real API server.
#[derive(Clone)]
pub(crate) struct Upstream(Arc<ClientConfig>);

impl Upstream {
    pub fn new(api_server: &ApiServer) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(api_server.certificate()).unwrap()).unwrap();
        let tls = ClientConfig::builder_with_provider(crate::api_server::crypto());
        let tls = tls.with_safe_default_protocol_versions().unwrap();
        Self(tls.with_root_certificates(roots).with_no_client_auth().into())
    }

    pub fn send(
        &self,
        mut request: ApiRequest,
        http_version: &str,
    ) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let socket = TcpStream::connect(ApiServer::URL.trim_start_matches("https://"))?;
        let session = ClientConnection::new(self.0.clone(), socket.peer_addr()?.ip().into());
        let mut server = StreamOwned::new(session.unwrap(), socket);
        request.set_header("connection", "close");
        let headers = request.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n"));
        let headers = String::from_iter(headers);
        let ApiRequest { method, target, body, .. } = &request;
        let head = format!("{method} {target} HTTP/{http_version}\r\n{headers}\r\n");
        server.write_all(&[head.as_bytes(), body].concat())?;
        Ok(server)
    }
}

pub(crate) fn read_request(client: impl Read) -> io::Result<ApiRequest> {
    let mut reader = BufReader::new(client);
    let mut lines = reader.by_ref().lines().map_while(Result::ok);
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
    let headers = lines.map_while(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
    });
    let mut words = first.split(' ').map(String::from);
    let (method, target) = (words.next().unwrap(), words.next().unwrap());
    let mut request = ApiRequest { method, target, headers: headers.collect(), body: Vec::new() };
    request.body = vec![0; request.header("content-length").map_or(0, |n| n.parse().unwrap())];
    reader.read_exact(&mut request.body)?;
    Ok(request)
}

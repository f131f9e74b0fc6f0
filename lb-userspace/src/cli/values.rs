//! Parses and validates the values of flags.

use std::{net::SocketAddr, path::PathBuf};

use clap::value_parser;
use http::Uri;
use ipnet::IpNet;

use crate::{
    admin::control::Subject,
    cluster::{MAX_POOL_ADDRESSES, Name},
    source::api_server_ip,
    util::{names, text::list_items},
};

pub fn capacity() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=1 << 24)
}

pub fn server_url(text: &str) -> Result<Uri, &'static str> {
    let url =
        text.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
    url.ok_or("write a URL such as https://192.0.2.1:6443")
}

/// Parses the path of a socket. A `unix://` URL is accepted too, since the kubelet and crictl use
/// that form.
pub fn socket_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = text.strip_prefix("unix://").unwrap_or(text);
    (!path.is_empty() && !path.contains("://"))
        .then(|| path.into())
        .ok_or("write the path of a unix socket")
}

pub fn namespaced_name(text: &str) -> Result<Name, &'static str> {
    match text.parse() {
        Ok(Subject::Service(name)) if text.contains('/') => Ok(name),
        _ => Err("write NAMESPACE/NAME"),
    }
}

pub fn range(text: &str) -> Result<IpNet, &'static str> {
    text.trim().parse().map_err(|_| "write a range such as 192.0.2.0/24")
}

/// The host numbers of `--pool-address-hosts`.
#[derive(Clone)]
pub struct Hosts(pub Vec<u32>);

pub fn hosts(text: &str) -> Result<Hosts, String> {
    let mut numbers = Vec::new();
    for item in list_items(text) {
        let (first, last) = item.split_once('-').unwrap_or((&item, &item));
        let range = match (first.parse::<u32>(), last.parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => first..=last,
            _ => return Err(format!("{item:?} is not a host number, or a range such as 240-243")),
        };
        numbers.extend(range.take(MAX_POOL_ADDRESSES + 1));
        if numbers.len() > MAX_POOL_ADDRESSES {
            return Err(format!("a pool has at most {MAX_POOL_ADDRESSES} addresses"));
        }
    }
    Ok(Hosts(numbers))
}

pub fn label_key(text: &str) -> Result<String, &'static str> {
    let key = text.trim();
    names::is_label_key(key).then(|| key.into()).ok_or("not a label key")
}

pub fn namespace(text: &str) -> Result<String, String> {
    names::namespace(text.trim()).map(String::from)
}

pub fn api_backend(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.trim().parse().ok().filter(|address: &SocketAddr| address.port() != 0);
    let address = address.ok_or("write an address such as 169.254.30.10:10550")?;
    let ip = api_server_ip(&address.ip().to_string());
    let ip = ip.map_err(|_| "pods must be able to reach it, so it cannot be a loopback address")?;
    Ok(SocketAddr::new(ip, address.port()))
}

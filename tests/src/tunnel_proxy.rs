//! A forward proxy on the switch that speaks HTTP CONNECT and SOCKS5, and leads only to the API
//! server.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use crate::{ApiServer, api_request::read_request};

pub struct TunnelProxy(TcpListener);

impl TunnelProxy {
    pub const ADDRESS: &str = "10.0.0.1:3128";
    /// The only user name and password that the proxy accepts, as they are written in a URL.
    pub const LOGIN: &str = "shop:p%40ss";

    pub fn start() -> Self {
        let listener = TcpListener::bind(Self::ADDRESS).unwrap();
        let accepting = listener.try_clone().unwrap();
        thread::spawn(move || {
            while let Ok((client, _)) = accepting.accept() {
                thread::spawn(move || serve(&client));
            }
        });
        Self(listener)
    }
}

impl Drop for TunnelProxy {
    fn drop(&mut self) {
        let _ = socket2::SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

/// The proxy takes only this name, which the nodes cannot resolve themselves.
const SERVER_NAME: &str = ApiServer::NAMES[0];

fn serve(client: &TcpStream) -> io::Result<()> {
    let mut first = [0];
    client.peek(&mut first)?;
    if !if first == [5] { accept_socks(client)? } else { accept_connect(client)? } {
        return Ok(());
    }
    let server = TcpStream::connect(ApiServer::URL.trim_start_matches("https://"))?;
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = io::copy(&mut &server, &mut { client });
            client.shutdown(Shutdown::Both)
        });
        let _ = io::copy(&mut { client }, &mut &server);
        server.shutdown(Shutdown::Both)
    })
}

fn accept_connect(mut client: &TcpStream) -> io::Result<bool> {
    let request = read_request(client)?;
    let is_accepted = request.header("proxy-authorization") == Some("Basic c2hvcDpwQHNz")
        && request.target == format!("{SERVER_NAME}:6443");
    let status = if is_accepted { "200 OK" } else { "407 Proxy Authentication Required" };
    client.write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes()).map(|()| is_accepted)
}

/// The messages are those of RFC 1928 and RFC 1929.
fn accept_socks(mut client: &TcpStream) -> io::Result<bool> {
    let name = SERVER_NAME.as_bytes();
    let connect = [&[5, 1, 0, 3, name.len() as u8], name, &6443_u16.to_be_bytes()].concat();
    let dialogue: [(&[u8], &[u8], &[u8]); 3] = [
        (&[5, 1, 2], &[5, 2], &[5, 0xff]),
        (b"\x01\x04shop\x04p@ss", &[1, 0], &[1, 1]),
        (&connect, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0], &[5, 2, 0, 1, 0, 0, 0, 0, 0, 0]),
    ];
    for (expected, acceptance, refusal) in dialogue {
        let mut message = [0; 512];
        let length = client.read(&mut message)?;
        if message[..length] != *expected {
            return client.write_all(refusal).map(|()| false);
        }
        client.write_all(acceptance)?;
    }
    Ok(true)
}

//! The DNS probe's queries, and what counts as an answer to them (RFC 1035, section 4).

use std::{io, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::Reply;

/// A probe must not depend on the server's upstream, which an offline site cannot reach. No single
/// query is answered locally by all servers, so the probe sends both of these and needs one answer.
///
/// The first asks for `localhost A` in version 1 of EDNS, which a server must reject at once with
/// BADVERS (RFC 6891, section 6.1.3). To a server that ignores EDNS, it is an ordinary query. The
/// second asks for `version.bind CH TXT`, which CoreDNS would forward.
pub const QUERIES: [&[u8]; 2] = [
    b"ns\0\0\0\x01\0\0\0\0\0\x01\x09localhost\0\0\x01\0\x01\0\0\x29\x02\0\0\x01\0\0\0\0",
    b"nt\0\0\0\x01\0\0\0\0\0\0\x07version\x04bind\0\0\x10\0\x03",
];
/// The length of the ID and the flags, with which a DNS header starts.
pub const HEADER_START: usize = 4;
const IS_RESPONSE: u8 = 0x80;
const SERVFAIL: u8 = 2;

/// Under `nearside/health-check: dns`, only a response to one of the queries counts, and SERVFAIL
/// does not. Otherwise anything does.
pub fn is_acceptable(start: &[u8; HEADER_START], is_strict: bool) -> bool {
    !is_strict
        || QUERIES.iter().any(|query| query[..2] == start[..2])
            && start[2] & IS_RESPONSE != 0
            && start[3] & 0x0f != SERVFAIL
}

pub async fn ask_by_tcp(mut stream: TcpStream, is_strict: bool, limit: Duration) -> Reply {
    let mut reply = Reply::Hangs;
    // The second query goes out only after a bad answer. A server that handles a connection's
    // queries in turn would otherwise be left with one that nobody waits for.
    let exchange = async {
        for query in QUERIES {
            stream.write_all(&[&(query.len() as u16).to_be_bytes(), query].concat()).await?;
            let high = stream.read_u8().await?;
            reply = if is_strict { Reply::Fails } else { Reply::Answers };
            let mut message = vec![0; u16::from_be_bytes([high, stream.read_u8().await?]).into()];
            if is_strict {
                stream.read_exact(&mut message).await?;
            }
            if !is_strict || message.first_chunk().is_some_and(|start| is_acceptable(start, true)) {
                return io::Result::Ok(Reply::Answers);
            }
        }
        Ok(Reply::Fails)
    };
    match timeout(limit, exchange).await {
        Ok(Ok(reply)) => reply,
        Ok(Err(_)) if is_strict => Reply::Fails,
        // A server that hangs up is alive.
        Ok(Err(_)) => Reply::Answers,
        Err(_) => reply,
    }
}

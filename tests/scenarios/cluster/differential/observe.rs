use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use nearside_lab::Host;
use socket2::{Domain, Type};

use super::{Case, Client, Side, Target};

const SAMPLES: usize = 24;
const SILENCE: Duration = Duration::from_millis(150);

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// Each backend, named as seen from the side, and whether it saw the client's own address.
    Answered(BTreeMap<String, bool>),
    Refused,
    Silent,
}

impl Outcome {
    pub fn class(&self) -> usize {
        match self {
            Self::Answered(_) => 0,
            Self::Refused => 1,
            Self::Silent => 2,
        }
    }
}

/// Further attempts take more samples and wait longer.
pub fn observe(
    side: &Side,
    client: Client,
    case: &Case,
    target: Target,
    attempt: usize,
) -> Outcome {
    let (client, address) = (side.client(client), case.address(target, side));
    // An ICMPv6 refusal that arrives during `connect` counts only at the SYN's repeat, after 1 s.
    let timeout = if attempt == 1 { SILENCE } else { 10 * SILENCE };
    let mut answers = BTreeMap::new();
    for _ in 0..SAMPLES * attempt {
        let answer = match case.is_udp {
            true => ask_by_udp(client, address, timeout),
            false => client.connect_within(address, timeout).and_then(|http| http.ask_for_client()),
        };
        let answer = match answer {
            Ok(answer) => answer,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Outcome::Refused,
            Err(_) => return Outcome::Silent,
        };
        let (name, seen) = answer.split_once(' ').unwrap();
        let name =
            name.replace(&side.node.name, "own").replace("theirs", "twin").replace("ours", "twin");
        answers.insert(name, seen == case.ip_of(client).to_string());
    }
    Outcome::Answered(answers)
}

fn ask_by_udp(client: &Host, address: SocketAddr, timeout: Duration) -> io::Result<String> {
    let socket = UdpSocket::from(client.socket(Domain::for_address(address), Type::DGRAM));
    socket.set_read_timeout(Some(timeout))?;
    socket.connect(address)?;
    // netfilter fails a local send whether it rejects or drops. What follows tells the two apart.
    socket
        .send(b"client")
        .or_else(|e| if e.kind() == ErrorKind::PermissionDenied { Ok(0) } else { Err(e) })?;
    let mut buffer = [0; 128];
    let length = socket.recv(&mut buffer)?;
    Ok(String::from_utf8_lossy(&buffer[..length]).into())
}

//! Connections to a pool's address, spread over the pool's nodes. `cargo xtask bench peers`
//! measures how long the connections pause, and how evenly they spread.

mod changes;
mod choice;
mod on_the_host;
mod packets;

use std::{collections::BTreeSet, net::SocketAddr};

use nearside_lab::{Http, Server, Service, Shop, Site, Udp};

use crate::TARGET_PORT;

/// With this many flows in each family, each of three nodes gets some.
const FLOWS: usize = 40;

/// A shop whose pods serve the Service `s` on TCP and UDP port 80 of the pool's address.
struct Fixture {
    service: Service,
    servers: Vec<Server>,
    shop: Shop,
}

impl Fixture {
    /// Starts three nodes, and makes the pods with the numbers in `ready` the Service's endpoints.
    fn new(ready: &[usize]) -> Self {
        Self::with(Shop::LABELS, ready, |service| service)
    }

    fn with(
        labels: &[(&'static str, &'static str)],
        ready: &[usize],
        change: impl FnOnce(Service) -> Service,
    ) -> Self {
        let shop = Shop::on(Site::with_manifests(), 3, labels);
        let servers = shop.pods.iter().map(|pod| pod.serve(TARGET_PORT)).collect();
        let service = change(Shop::service("s", 80).tcp(80, TARGET_PORT).udp(80, TARGET_PORT));
        let fixture = Self { service, servers, shop };
        fixture.set_endpoints(ready, &[]);
        fixture
    }

    #[track_caller]
    fn set_endpoints(&self, ready: &[usize], terminating: &[usize]) {
        self.shop.publish(&self.service, ready, terminating);
        self.shop.wait_for_spread(&[0, 1, 2], "s", ready);
    }

    /// Opens connections and UDP sessions in both families. Each pod must see the client's address.
    #[track_caller]
    fn open(&self) -> Vec<Flow> {
        let client = &self.shop.client;
        let open = |frontend: SocketAddr| {
            let (stream, session) =
                (client.connect(frontend).unwrap(), client.transient_udp(frontend, Flow::TIMEOUT));
            session.connect(frontend).unwrap();
            [Socket::Tcp(stream), Socket::Udp(session)]
        };
        let sockets = Shop::frontends(80).repeat(FLOWS).into_iter().flat_map(open);
        sockets.map(|socket| Flow { pod: socket.ask(), socket }).collect()
    }
}

enum Socket {
    Tcp(Http),
    Udp(Udp),
}

impl Socket {
    /// Returns the name of the pod that answers, which must see the client's own address.
    #[track_caller]
    fn ask(&self) -> String {
        let (answer, own) = match self {
            Self::Tcp(stream) => (stream.ask_for_client(), stream.0.local_addr()),
            Self::Udp(session) => {
                let answer = session.send(b"client").and_then(|_| session.answer());
                (answer.map(|(text, _)| text), session.local_addr())
            }
        };
        let answer = answer.unwrap();
        let (pod, seen) = answer.split_once(' ').unwrap();
        assert_eq!(seen, own.unwrap().ip().to_string(), "the client's address at {pod}");
        pod.into()
    }
}

struct Flow {
    socket: Socket,
    pod: String,
}

impl Flow {
    const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20);

    fn is_tcp(&self) -> bool {
        matches!(self.socket, Socket::Tcp(_))
    }
}

#[track_caller]
fn all_stay<'a>(flows: impl IntoIterator<Item = &'a Flow>) {
    for flow in flows {
        assert_eq!(flow.socket.ask(), flow.pod, "TCP: {}", flow.is_tcp());
    }
}

fn pods_of(flows: &[Flow]) -> Vec<&str> {
    BTreeSet::from_iter(flows.iter().map(|flow| flow.pod.as_str())).into_iter().collect()
}

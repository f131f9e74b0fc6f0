//! A real MQTT broker in a pod, and a client that speaks just enough of MQTT 3.1.1 to use it.

use std::{
    fs,
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
};

use crate::{Host, Process, eventually, sandbox};

const CONNECT: u8 = 0x10;
const CONNECTION_ACCEPTED: [u8; 4] = [0x20, 2, 0, 0];
/// A message that the broker must acknowledge.
const PUBLISH_AT_LEAST_ONCE: u8 = 0x32;
const FIRST_MESSAGE_ACKNOWLEDGED: [u8; 4] = [0x40, 2, 0, 1];

pub struct Mqtt(pub TcpStream);

impl Mqtt {
    pub const PORT: u16 = 1883;

    /// Sends a message, and leaves its acknowledgement for [`Self::acknowledgement`].
    pub fn publish(&self) -> io::Result<()> {
        self.send(PUBLISH_AT_LEAST_ONCE, b"\0\x04till\0\x01open")
    }

    pub fn acknowledgement(&self) -> io::Result<()> {
        self.expect(FIRST_MESSAGE_ACKNOWLEDGED)
    }

    /// `body` must be shorter than 128 bytes, so that its length takes one byte.
    fn send(&self, kind: u8, body: &[u8]) -> io::Result<()> {
        (&self.0).write_all(&[&[kind, body.len() as u8], body].concat())
    }

    fn expect(&self, wanted: [u8; 4]) -> io::Result<()> {
        let mut packet = [0; 4];
        (&self.0).read_exact(&mut packet)?;
        assert_eq!(packet, wanted);
        Ok(())
    }
}

impl Host {
    /// Starts a broker, which logs each client's address and identifier, and waits until it
    /// listens.
    pub fn mosquitto(&self) -> Process {
        let file = sandbox::path(format!("{}-mosquitto.conf", self.name));
        // A change of user would cancel the signal that ends the broker together with the lab.
        let settings = format!("listener {}\nallow_anonymous true\nuser root\n", Mqtt::PORT);
        fs::write(&file, settings).unwrap();
        let broker = self.spawn("mosquitto", self.command("mosquitto").arg("-c").arg(file));
        eventually("mosquitto listen", || self.connect(([127, 0, 0, 1], Mqtt::PORT).into()));
        broker
    }

    /// Opens a session that has no keep-alive timer.
    pub fn connect_mqtt(&self, broker: SocketAddr, identifier: &str) -> io::Result<Mqtt> {
        let client = Mqtt(self.connect(broker)?.0);
        let header = b"\0\x04MQTT\x04\x02\0\0\0";
        client.send(
            CONNECT,
            &[header, &[identifier.len() as u8][..], identifier.as_bytes()].concat(),
        )?;
        client.expect(CONNECTION_ACCEPTED).map(|()| client)
    }
}

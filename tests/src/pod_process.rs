//! The process that stands in for a pod, and makes sockets on request.
//!
//! A socket belongs to the network namespace and cgroup in which it was made, and those decide
//! which socket hooks apply. A test can therefore use a pod's sockets as its own, with ordinary
//! calls.

use std::{
    io::{IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::{Domain, Socket, Type};

/// Serves requests on standard input until it closes.
pub fn serve() {
    let mut channel = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let mut held = Vec::new();
    let mut request = [0; 4];
    while channel.read_exact(&mut request).is_ok() {
        let [domain, kind, protocol, hold] = request.map(i32::from);
        let socket = Socket::new(domain.into(), kind.into(), Some(protocol.into())).unwrap();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let descriptors = [socket.as_fd()];
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(&channel, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
        if hold != 0 {
            held.push(socket);
        } else {
            drop(socket);
        }
        // The second byte tells the test that this process has closed its copy, unless asked to
        // hold it.
        channel.write_all(&[0]).unwrap();
    }
}

/// Asks a pod's process for a socket. With `hold` the process keeps it open too, so that the agent
/// can find the socket among the process's descriptors.
pub(crate) fn request(
    mut channel: &UnixStream,
    domain: Domain,
    kind: Type,
    protocol: u8,
    hold: bool,
) -> Socket {
    channel
        .write_all(&[i32::from(domain) as u8, i32::from(kind) as u8, protocol, hold.into()])
        .unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    recvmsg(channel, &mut [IoSliceMut::new(&mut [0])], &mut control, flags).unwrap();
    channel.read_exact(&mut [0]).expect("the pod has died");
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut sockets)) => sockets.next().unwrap().into(),
        _ => panic!("the pod sent no socket"),
    }
}

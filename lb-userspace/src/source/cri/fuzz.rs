//! Fuzzes what a container runtime answers: gRPC's frames, and the CRI's messages in them.

use std::{path::PathBuf, sync::LazyLock};

use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixListener,
    runtime::{Builder, Runtime},
};

use super::{
    grpc::{self, Channel},
    inventory::Inventory,
    messages::{self, ListPodSandboxResponse, PodSandboxStatusResponse},
};

/// An input that starts with this byte is all that the server sends on its connection. Any other
/// is the body of one response, which is far quicker to test.
const WHOLE_CONNECTION: u8 = b'H';

// The types and flags of HTTP/2's frames (RFC 9113, section 6).
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

pub fn run(input: &[u8]) -> bool {
    match input {
        [WHOLE_CONNECTION, answer @ ..] => call_a_server_that_sends(answer),
        body => grpc::unframe(body).is_some_and(|message| {
            assert_eq!(grpc_frame(message), body);
            decode_messages(message)
        }),
    }
}

/// Reads `bytes` as each of the runtime's responses, and uses the results as the agent does.
pub fn decode_messages(bytes: &[u8]) -> bool {
    let status = PodSandboxStatusResponse::decode(bytes).ok().and_then(|response| response.status);
    let sandboxes = ListPodSandboxResponse::decode(bytes).unwrap_or_default().items;
    let is_accepted = status.is_some() || !sandboxes.is_empty();
    let mut inventory = Inventory::default();
    if let Some(status) = status {
        inventory.learn(sandboxes.first().map_or("", |sandbox| &sandbox.id), &status);
    }
    inventory.pods(sandboxes);
    is_accepted
}

fn call_a_server_that_sends(answer: &[u8]) -> bool {
    static SERVER: LazyLock<(Runtime, UnixListener, PathBuf)> = LazyLock::new(|| {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        // An abstract socket leaves no file behind.
        let path = PathBuf::from(format!("\0nearside-fuzz-{}", std::process::id()));
        let listener = runtime.block_on(async { UnixListener::bind(&path) }).unwrap();
        (runtime, listener, path)
    });
    let (runtime, listener, path) = &*SERVER;
    let client = async { messages::list(&Channel::open(path).await?).await };
    let server = async {
        let (mut stream, mut request) = (listener.accept().await.unwrap().0, Vec::new());
        let last_frame = http_frame(DATA, END_STREAM, &grpc_frame(&[]));
        while !request.ends_with(&last_frame) {
            assert_ne!(stream.read_buf(&mut request).await.unwrap(), 0, "no request came");
        }
        // The client hangs up as soon as it has seen enough, so these may fail.
        let _ = stream.write_all(answer).await;
        let _ = stream.shutdown().await;
        stream
    };
    let (outcome, _stream) = runtime.block_on(async { tokio::join!(client, server) });
    outcome.is_ok()
}

/// Returns a list of sandboxes and the status of one.
pub fn messages() -> Vec<Vec<u8>> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let sandbox = [field(1, b"sandbox"), field(2, &field(2, b"uid"))].concat();
    let network = [field(1, b"10.244.0.7"), field(2, &field(1, b"fd00::7"))].concat();
    let status = [field(5, &network), field(6, &field(1, &field(2, &[8, 0])))].concat();
    vec![field(1, &sandbox).repeat(2), field(1, &status)]
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::from_iter(messages().iter().map(|message| grpc_frame(message)));
    let (first_half, second_half) = seeds[0].split_at(3);
    // In HPACK (RFC 7541), 0x88 is `:status: 200`, and a zero starts a literal name and value.
    let connection = [
        vec![WHOLE_CONNECTION],
        vec![0, 0, 0, SETTINGS, 0, 0, 0, 0, 0],
        http_frame(HEADERS, END_HEADERS, &[0x88]),
        http_frame(DATA, 0, first_half),
        http_frame(DATA, 0, second_half),
        http_frame(
            HEADERS,
            END_HEADERS | END_STREAM,
            b"\0\x0bgrpc-status\x010\0\x0cgrpc-message\x02ok",
        ),
    ];
    seeds.push(connection.concat());
    seeds
}

fn grpc_frame(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

/// Builds a short frame of the client's first stream.
fn http_frame(r#type: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, r#type, flags, 0, 0, 0, 1], payload].concat()
}

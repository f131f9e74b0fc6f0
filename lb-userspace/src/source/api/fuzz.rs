//! Fuzzes the API server's protobuf, and the decoder of the objects in it.

use super::wire::Format;
use crate::{cluster::Kind, source::decode::decode};

/// The first byte chooses the kind of object. The rest is read as a list, as a watch and as an
/// error.
pub fn run(input: &[u8]) -> bool {
    let Some((&kind, mut bytes)) = input.split_first() else { return false };
    let kind = Kind::ALL[usize::from(kind) % Kind::ALL.len()];
    Format::Protobuf.status(bytes);
    let mut objects = Format::Protobuf.page(kind, bytes).map_or(Vec::new(), |page| page.objects);
    while let Ok(Some((event, length))) = Format::Protobuf.event(kind, bytes) {
        assert!(length > 0, "the watch would read this event for ever");
        objects.push(decode(kind, &event.object, None));
        bytes = &bytes[length..];
    }
    for problem in objects.iter().flat_map(|decoded| &decoded.problems) {
        assert!(!problem.to_string().contains(char::is_control), "{problem:?}");
    }
    objects.iter().any(|decoded| decoded.object.is_some())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let samples: [(Kind, &[u8]); 4] = [
        (Kind::Service, include_bytes!("wire/samples/services.pb")),
        (Kind::Slice, include_bytes!("wire/samples/slices.pb")),
        (Kind::Node, include_bytes!("wire/samples/nodes.pb")),
        (Kind::Node, include_bytes!("wire/samples/nodes-watch.pb")),
    ];
    let number = |kind| Kind::ALL.iter().take_while(|&&other| other != kind).count() as u8;
    samples.map(|(kind, bytes)| [&[number(kind)], bytes].concat()).into()
}

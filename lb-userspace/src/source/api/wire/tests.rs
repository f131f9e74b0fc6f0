//! Tests both decoders on recorded responses.
//!
//! The samples are the responses of kube-apiserver 1.34 to the same requests in both encodings.
//! Their objects set most of the fields that the decoder reads. There is no sample of a
//! ServiceCIDR.

use super::*;
use crate::cluster::Object;

macro_rules! sample {
    ($name:literal) => {
        [
            (Format::Json, include_bytes!(concat!("samples/", $name, ".json"))),
            (Format::Protobuf, include_bytes!(concat!("samples/", $name, ".pb"))),
        ]
    };
}

type Sample = [(Format, &'static [u8]); 2];

const LISTS: [(Kind, Sample); 3] = [
    (Kind::Service, sample!("services")),
    (Kind::Slice, sample!("slices")),
    (Kind::Node, sample!("nodes")),
];
const WATCH: Sample = sample!("nodes-watch");

#[test]
fn both_encodings_give_the_same_objects() {
    for (kind, sample) in LISTS {
        let [json, protobuf] = sample.map(|(format, bytes)| {
            let page = format.page(kind, bytes).unwrap();
            assert!(!page.version.is_empty() && page.next.is_none());
            Vec::from_iter(
                page.objects.into_iter().map(|decoded| (decoded.object.unwrap(), decoded.problems)),
            )
        });
        assert!(!json.is_empty());
        assert_eq!(json, protobuf);
        if let Object::Node(node) = &protobuf[0].0 {
            assert!(node.is_unreachable && node.addresses.len() == 2);
        }
    }
}

#[test]
fn events_are_found_however_the_stream_is_split() {
    for (format, bytes) in WATCH {
        let (mut buffer, mut names) = (Vec::new(), Vec::new());
        for &byte in bytes {
            buffer.push(byte);
            if let Some((event, length)) = format.event(Kind::Node, &buffer).unwrap() {
                assert!(
                    matches!(event.action, Action::Add | Action::Change) && event.version.is_some()
                );
                names.push(event.object["metadata"]["name"].to_string());
                buffer.drain(..length);
            }
        }
        names.sort();
        assert_eq!(names, [r#""n1""#, r#""n2""#]);
    }
}

#[test]
fn a_list_cut_short_is_never_taken_for_a_shorter_one() {
    for (kind, sample) in LISTS {
        for (format, bytes) in sample {
            let whole = format.page(kind, bytes).unwrap().objects.len();
            for length in 0..bytes.len() {
                let page = format.page(kind, &bytes[..length]);
                assert!(page.is_err() || page.unwrap().objects.len() == whole, "{length}");
            }
        }
    }
}

#[test]
fn damaged_protobuf_is_refused_or_reported_without_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut refused, mut reported) = (0, 0);
    for _ in 0..1000 {
        for (kind, [_, (format, bytes)]) in LISTS.into_iter().chain([(Kind::Node, WATCH)]) {
            let mut bytes = bytes.to_vec();
            for _ in 0..3 {
                let index = random.usize(..bytes.len());
                bytes[index] = random.u8(..);
            }
            refused += usize::from(format.event(kind, &bytes).is_err());
            let objects = format.page(kind, &bytes).map(|page| page.objects).unwrap_or_default();
            reported += objects.iter().filter(|decoded| !decoded.problems.is_empty()).count();
        }
    }
    assert!(refused > 0 && reported > 0);
}

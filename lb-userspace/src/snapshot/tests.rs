//! Tests of the snapshot's format, its compatibility with release 0.1.0, and the schedule of saves.

use std::{
    io::{Read, Write},
    time::Duration,
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use serde_json::Value;
use tokio::time::Instant;

use super::{saver::Schedule, *};
use crate::cluster::{PodId, ServiceCidr};

/// A snapshot as release 0.1.0 wrote it, with every field and variant. Never edit that file, since
/// it pins the format.
const VERSION_1: &str = include_str!("version-1.jsonl");

fn version_1() -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(VERSION_1.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn version_1_loads_completely_and_survives_a_save() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::new(folder.path());
    fs::write(folder.path().join(FILE_NAME), version_1()).unwrap();
    store.save(&store.load(&"n1".into()).unwrap()).unwrap();
    let objects = store.load(&"n1".into()).unwrap().objects;

    let stored = VERSION_1.lines().skip(1).map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert_eq!(serde_json::to_value(&objects).unwrap(), stored.collect::<Value>());
    let Object::Slice(slice) = &objects[1] else { panic!("not a slice") };
    assert_eq!(slice.endpoints[0].pod, Some(PodId::of("a")), "a pod's hash is part of the format");
}

#[test]
fn service_cidrs_survive_a_save_and_add_no_line_that_the_first_release_would_reject() {
    let Ok(mut snapshot) = format::read(&version_1()[..]) else { panic!("unreadable") };
    let ranges = ["10.96.0.0/16", "fd00:96::/112"].map(|range| range.parse().unwrap()).into();
    snapshot
        .objects
        .push(Object::ServiceCidr(ServiceCidr { name: "kubernetes".into(), ranges }.into()));
    let (mut bytes, mut text) = (Vec::new(), String::new());
    format::write(&snapshot, &mut bytes).unwrap();
    assert_eq!(format::read(&bytes[..]).ok().map(|read| read.objects), Some(snapshot.objects));

    GzDecoder::new(&bytes[..]).read_to_string(&mut text).unwrap();
    let [mut written, released] = [&text, VERSION_1].map(|text| {
        Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()))
    });
    written[0].as_object_mut().unwrap().remove("service_cidrs").unwrap();
    assert_eq!(written, released);
}

#[test]
fn a_truncated_or_corrupted_snapshot_is_never_read_as_a_different_one() {
    let whole = version_1();
    let objects = |bytes: &[u8]| format::read(bytes).ok().map(|snapshot| snapshot.objects);
    let right = objects(&whole).unwrap();
    for index in 0..whole.len() {
        assert_eq!(objects(&whole[..index]), None, "cut at {index}");
        let mut flipped = whole.clone();
        flipped[index] ^= 1 << (index % 8);
        assert!(objects(&flipped).is_none_or(|objects| objects == right), "flip at {index}");
    }
}

#[test]
fn saves_come_soon_after_an_idle_period_and_once_a_minute_at_most() {
    let (start, mut schedule) = (Instant::now(), Schedule::default());
    let mut saves = Vec::new();
    for second in 0..600 {
        let now = start + Duration::from_secs(second);
        if second <= 130 || second == 400 {
            schedule.note_change(now);
        }
        if schedule.due.is_some_and(|due| due <= now) {
            schedule.note_save(now);
            saves.push(second);
        }
    }
    assert_eq!(saves, [0, 60, 120, 180, 402]);
}

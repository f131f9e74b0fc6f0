//! The snapshot's file format: a header line and then one JSON object on each line, all compressed
//! with gzip. The CRC-32 of gzip (RFC 1952) is what detects a damaged file.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    sync::{Arc, LazyLock},
    time::Duration,
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Snapshot;
use crate::cluster::{Name, Object, Outages, ServiceCidr, ServiceKind, State};

/// The format's version. Raise it only if an older release would misread the file, which a new
/// field with a default does not cause.
const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Header {
    version: u32,
    pub node: Name,
    boot_id: String,
    /// When the snapshot was saved. The clock may have been wrong, so this time never decides
    /// whether the snapshot is used.
    pub saved_at: Timestamp,
    /// The age of the objects at `saved_at`, or `None` if it is unknown.
    #[serde(default = "fresh", skip_serializing_if = "is_fresh")]
    age_seconds: Option<u32>,
    /// The peers that this node has ever received a record from.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub peers: BTreeSet<Name>,
    /// The endpoints that are kept although they are not ready, by node.
    #[serde(default, skip_serializing_if = "Outages::is_empty")]
    pub outages: Outages,
}

fn fresh() -> Option<u32> {
    Some(0)
}

fn is_fresh(age_seconds: &Option<u32>) -> bool {
    *age_seconds == fresh()
}

impl Header {
    /// Builds the header for the current state. If the state's objects still date from before a
    /// reboot, the boot ID is left empty, so that the next agent does not take their pod addresses
    /// as current.
    pub(super) fn of(state: &State, current_at: Option<Timestamp>) -> Self {
        let saved_at = Timestamp::now();
        let age = current_at.map(|time| saved_at.duration_since(time).as_secs());
        Self {
            version: VERSION,
            node: state.own_node().clone(),
            boot_id: if state.objects_predate_reboot() { "" } else { boot_id() }.into(),
            saved_at,
            age_seconds: age.and_then(|seconds| seconds.try_into().ok()),
            peers: state.known_peers().clone(),
            outages: state.outages().clone(),
        }
    }

    /// When the objects were last known to be current.
    pub fn current_at(&self) -> Option<Timestamp> {
        self.saved_at.checked_sub(Duration::from_secs(self.age_seconds?.into())).ok()
    }

    pub fn is_of_this_boot(&self) -> bool {
        !self.boot_id.is_empty() && self.boot_id == boot_id()
    }
}

/// The header line, which also holds the kinds of object that were added after release 0.1.0. That
/// release treats a line of an unknown kind as damage but ignores unknown fields of the header, so
/// it can still use the snapshot after a rollback.
#[derive(Deserialize, Serialize)]
struct FirstLine<H> {
    #[serde(flatten)]
    header: H,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    service_cidrs: Vec<Arc<ServiceCidr>>,
}

/// Returns the random ID that the kernel generates at each boot.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| {
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
    });
    ID.trim()
}

pub enum Unreadable {
    Newer(u32),
    Damaged(io::Error),
}

impl<E: Into<io::Error>> From<E> for Unreadable {
    fn from(error: E) -> Self {
        Self::Damaged(error.into())
    }
}

pub fn write(snapshot: &Snapshot, file: impl Write) -> io::Result<()> {
    let mut text = BufWriter::new(GzEncoder::new(file, Compression::fast()));
    let (mut service_cidrs, mut lines) = (Vec::new(), Vec::new());
    for object in &snapshot.objects {
        match object {
            Object::ServiceCidr(cidr) => service_cidrs.push(cidr.clone()),
            Object::Service(_) | Object::Slice(_) | Object::Node(_) => lines.push(object),
        }
    }
    serde_json::to_writer(&mut text, &FirstLine { header: &snapshot.header, service_cidrs })?;
    for object in lines {
        text.write_all(b"\n")?;
        serde_json::to_writer(&mut text, object)?;
    }
    text.write_all(b"\n")?;
    text.into_inner()?.finish().map(drop)
}

/// Restores a Service's kind. The format stores Services and ServiceImports alike, and only a
/// suffix of the name tells them apart.
fn with_kind(mut object: Object) -> Object {
    if let Object::Service(service) = &mut object
        && service.name.as_str().ends_with(Name::IMPORT_SUFFIX)
    {
        Arc::make_mut(service).kind = ServiceKind::Import;
    }
    object
}

pub fn read(file: impl Read) -> Result<Snapshot, Unreadable> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let mut lines = BufReader::new(GzDecoder::new(file)).lines();
    let first = lines.next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))?;
    let Versioned { version } = serde_json::from_str(&first)?;
    if version > VERSION {
        return Err(Unreadable::Newer(version));
    }
    let FirstLine { header, service_cidrs } = serde_json::from_str(&first)?;
    let objects = lines.map(|line| Ok(with_kind(serde_json::from_str(&line?)?)));
    let objects = objects.chain(service_cidrs.into_iter().map(Object::ServiceCidr).map(Ok));
    Ok(Snapshot { header, objects: objects.collect::<io::Result<_>>()? })
}

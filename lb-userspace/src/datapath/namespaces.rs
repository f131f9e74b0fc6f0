//! Keeps the map `namespaces` up to date, which tells the socket hooks where to translate.

use std::{
    collections::BTreeMap,
    io,
    net::{Ipv4Addr, SocketAddr},
    os::fd::AsFd,
    path::PathBuf,
    sync::mpsc::{self, Sender},
    thread,
    time::Duration,
};

use aya::maps::{self, HashMap, MapData, RingBuf, SkStorage};
use lb_common::{Address, BYPASS_PRIORITY, Namespace, PARKING_PORT, Path, Protocol};
use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};
use tracing::warn;

use super::{
    Datapath, PacketPath, SocketScope,
    maps::{Map, WriteMap, hash_map, ring},
    sys,
};
use crate::{
    network::namespaces::{Changes, Finding, Surveyor},
    util::throttle::Throttle,
};

/// The longest that the agent's start waits for the first scan of the namespaces.
const FIRST_SURVEY_TIMEOUT: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Whether a scan has covered every namespace, so that the map's other entries can be deleted.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    All,
    Part,
}

pub struct NamespacePaths {
    map: HashMap<MapData, u64, Namespace>,
    cookies: SkStorage<MapData, u64>,
    /// The hooks report here each namespace that the map does not list.
    reports: RingBuf<MapData>,
    /// The cgroup whose namespaces are inspected. It is `None` if all pods take the same path.
    cgroup: Option<PathBuf>,
    has_packet_path: bool,
    may_park: bool,
}

impl Datapath {
    /// `follows_udp` says whether the agent moves connected UDP sockets to new backends.
    pub fn namespace_paths(
        &mut self,
        cgroup: PathBuf,
        follows_udp: bool,
    ) -> anyhow::Result<NamespacePaths> {
        let pods_have_both_paths = self.options.packet_path == PacketPath::All
            && self.options.socket_scope == SocketScope::All;
        Ok(NamespacePaths {
            map: hash_map(self.map("namespaces")?)?,
            cookies: maps::Map::SkStorage(self.map("namespace_cookies")?).try_into()?,
            reports: self.take_map("new_namespaces")?.try_into()?,
            cgroup: pods_have_both_paths.then_some(cgroup),
            has_packet_path: self.options.has_packet_path(),
            may_park: follows_udp,
        })
    }
}

impl NamespacePaths {
    /// Tells the hooks how to treat the namespaces that no scan has seen. Call it before the hooks
    /// are attached.
    pub fn prepare(&mut self) -> io::Result<()> {
        self.write(&[], Extent::Part)
    }

    /// Fills the map, and starts a thread that follows changes. Call it once the hooks are
    /// attached.
    pub fn start(mut self) -> io::Result<()> {
        if !self.has_packet_path {
            return self.write(&[], Extent::All);
        }
        let (changes, surveyor) = (Changes::listen()?, Surveyor::new()?);
        let (pending, done) = mpsc::channel();
        let follow = move || self.follow(&changes, &surveyor, pending);
        thread::Builder::new().name("namespaces".into()).spawn(follow)?;
        let _ = done.recv_timeout(FIRST_SURVEY_TIMEOUT);
        Ok(())
    }

    /// Scans the namespaces after each change. It drops `first_survey` to signal that the first
    /// scan is over.
    fn follow(&mut self, changes: &Changes, surveyor: &Surveyor, first_survey: Sender<()>) {
        let (mut first_survey, mut last_failure) = (Some(first_survey), None);
        let mut throttle = Throttle::for_this_thread();
        loop {
            let mut findings = Vec::new();
            let outcome = surveyor.survey(self.cgroup.as_deref(), || self.cookie(), &mut findings);
            let extent = if outcome.is_ok() { Extent::All } else { Extent::Part };
            let failure = outcome.and(self.write(&findings, extent)).err();
            first_survey.take();
            // The pause limits the CPU time that a pod can cost by changing its network often.
            thread::sleep(throttle.next_pause());
            match failure {
                None => self.wait(changes),
                Some(error) => {
                    if last_failure.replace(error.kind()) != Some(error.kind()) {
                        warn!("cannot tell which path suits each network namespace: {error}");
                    }
                    thread::sleep(RETRY_AFTER);
                }
            }
        }
    }

    fn wait(&mut self, changes: &Changes) {
        while !changes.take() & ring::take::<u64>(&mut self.reports).is_empty() {
            let [routes, nftables] = changes.descriptors();
            let descriptors = [routes, nftables, self.reports.as_fd()];
            // An interrupted wait is simply repeated.
            let _ =
                poll(&mut descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)), None);
        }
    }

    /// Returns the cookie of the calling thread's network namespace.
    fn cookie(&self) -> io::Result<u64> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        if let Some(cookie) = sys::namespace_cookie(socket.as_fd()) {
            return Ok(cookie);
        }
        // Before Linux 5.14 only a hook can read the cookie. It runs whether or not the `connect`
        // succeeds, and no packet is sent.
        socket.set_priority(BYPASS_PRIORITY)?;
        let _ = socket.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, PARKING_PORT)).into());
        let why = "before Linux 5.14, that needs the agent to run inside --cgroup";
        self.cookies.get(&socket, 0).map_err(|_| io::Error::new(io::ErrorKind::Unsupported, why))
    }

    /// Writes what a scan has observed to the map. If the namespaces do not all fit, the first ones
    /// are kept.
    fn write(&mut self, findings: &[Finding], extent: Extent) -> io::Result<()> {
        let path = if self.cgroup.is_some() { Path::Unknown } else { Path::HooksOnly };
        let unlisted =
            Namespace { source: [0; 16], path: path as u16, may_park: self.may_park.into() };
        let mut entries = vec![(Namespace::UNLISTED, unlisted)];
        for Finding { cookie, paths, sources } in findings {
            for ((is_ipv4, path), source) in [true, false].into_iter().zip(paths).zip(sources) {
                let source = source.map_or([0; 16], |ip| Address::new(ip, 0, Protocol::Tcp).ip);
                let entry = Namespace { source, path: *path as u16, may_park: 0 };
                entries.push((Namespace::key(*cookie, is_ipv4), entry));
            }
        }
        let wanted = BTreeMap::from_iter(entries.iter().copied());
        for key in Map::keys(&self.map).collect::<io::Result<Vec<_>>>()? {
            if extent == Extent::All && !wanted.contains_key(&key) {
                self.map.delete(&key)?;
            }
        }
        for (key, entry) in entries {
            if Map::get(&self.map, &key)? != Some(entry) {
                self.map.put(&key, &entry)?;
            }
        }
        Ok(())
    }
}

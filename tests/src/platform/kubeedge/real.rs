//! Runs KubeEdge's own CloudCore and EdgeCore in the lab, with only the modules that MetaServer
//! needs.
//!
//! edged, the iptables manager and the streams are off. Whatever the programs write goes to file
//! systems that only this lab has mounted.

use std::{
    env,
    ffi::CString,
    fs,
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};
use socket2::SockRef;

use super::{EdgeCore, KubeEdge, NAMESPACE, apply_and_aggregate};
use crate::{
    Host, Platform, PlatformProxy, Process, Site, at, eventually_with_backoff, objects_in, output,
    sandbox::path,
};

const WEBSOCKET: &str = "10.0.0.1:10000";
const HTTPS: &str = "10.0.0.1:10002";

#[derive(Clone)]
pub struct Programs {
    cloudcore: PathBuf,
    edgecore: PathBuf,
    /// KubeEdge's source, whose chart has the CRDs and CloudCore's ClusterRole.
    source: PathBuf,
}

impl Programs {
    pub fn of_this_run() -> Option<Self> {
        let names = ["LAB_CLOUDCORE", "LAB_EDGECORE", "LAB_KUBEEDGE_SOURCE"];
        match names.map(|name| env::var_os(name).map(PathBuf::from)) {
            [Some(cloudcore), Some(edgecore), Some(source)] => {
                Some(Self { cloudcore, edgecore, source })
            }
            [None, None, None] => None,
            _ => panic!("set all of {names:?}, or none"),
        }
    }
}

pub struct Cloud {
    programs: Programs,
    process: Mutex<Option<Process>>,
}

impl Cloud {
    pub fn start(site: &Site, programs: Programs, settings: KubeEdge, token: String) -> Self {
        mount_private_folders();
        let chart = programs.source.join("manifests/charts/cloudcore");
        let definitions =
            fs::read_dir(chart.join("crds")).unwrap().map(|file| file.unwrap().path());
        for file in definitions.chain([chart.join("templates/rbac_cloudcore.yaml")]) {
            for mut object in objects_in(&file) {
                object.as_object_mut().unwrap().remove("status");
                apply_and_aggregate(site.api_server(), &object);
            }
        }
        let kubeconfig =
            site.api_server().kubeconfig_with("cloudcore", |_, user| user["token"] = token.into());
        let off = json!({ "enable": false });
        let config = json!({
            "apiVersion": "cloudcore.config.kubeedge.io/v1alpha1", "kind": "CloudCore",
            "kubeAPIConfig": { "kubeConfig": kubeconfig },
            "modules": {
                "cloudHub": {
                    "advertiseAddress": ["10.0.0.1"], "unixsocket": off,
                    "authorization": { "enable": settings.impersonates_nodes, "debug": false },
                },
                "dynamicController": { "enable": !settings.lacks_dynamic_controller },
                "iptablesManager": off, "cloudStream": off, "router": off,
                "deviceController": off, "taskManager": off,
            },
        });
        fs::write(path("cloudcore.yaml"), config.to_string()).unwrap();
        let cloud = Self { programs, process: Mutex::default() };
        cloud.launch(site);
        cloud
    }

    fn launch(&self, site: &Site) {
        let mut command = site.switch.command(&self.programs.cloudcore);
        command.env_clear().current_dir(path("")).arg("--config").arg(path("cloudcore.yaml"));
        *self.process.lock().unwrap() = Some(site.switch.spawn("cloudcore", &mut command));
        for address in [WEBSOCKET, HTTPS] {
            eventually_with_backoff("CloudCore listen", || {
                assert_eq!(self.harm(), None);
                TcpStream::connect(address)
            });
        }
    }

    pub fn stop_during(&self, site: &Site, work: impl FnOnce()) {
        *self.process.lock().unwrap() = None;
        work();
        self.launch(site);
    }

    pub fn harm(&self) -> Option<String> {
        let mut process = self.process.lock().unwrap();
        let process = process.as_mut()?;
        process.has_exited().then(|| process.log().lines().last().unwrap_or_default().into())
    }

    pub fn join(&self, site: &Site, node: &Host) -> Edge {
        let mut token = Command::new("kubectl");
        token.arg("--kubeconfig").arg(site.api_server().admin_kubeconfig());
        token.arg("--cache-dir").arg(path("kubectl"));
        token.args(["get", "secret", "tokensecret", "--namespace", NAMESPACE]);
        let token = output(token.arg("--output=go-template={{.data.tokendata | base64decode}}"));
        let (relay, folder) = (Relay::start(), path(format!("{}-edgecore", node.name)));
        fs::create_dir(&folder).unwrap();
        let off = json!({ "enable": false });
        let config = json!({
            "apiVersion": "edgecore.config.kubeedge.io/v1alpha2", "kind": "EdgeCore",
            "database": { "dataSource": folder.join("store.db") },
            "modules": {
                "edged": { "enable": false, "hostnameOverride": node.name },
                "edgeHub": {
                    "token": token, "httpServer": format!("https://{HTTPS}"),
                    "websocket": { "server": relay.address }, "tlsCaFile": folder.join("ca.crt"),
                    "tlsCertFile": folder.join("edge.crt"), "tlsPrivateKeyFile": folder.join("edge.key"),
                },
                "metaManager": { "metaServer": { "enable": true } },
                "eventBus": off, "deviceTwin": off, "serviceBus": off, "edgeStream": off,
                "taskManager": off,
            },
        });
        fs::write(folder.join("edgecore.yaml"), config.to_string()).unwrap();
        let (host, port) = (site.unhooked(node), relay.address.port());
        host.nft(&format!(
            "add table ip edgecore
            add counter ip edgecore traffic
            add chain ip edgecore down {{ type filter hook input priority 0; }}
            add chain ip edgecore up {{ type filter hook output priority 0; }}
            add rule ip edgecore down tcp sport {port} counter name traffic
            add rule ip edgecore up tcp dport {port} counter name traffic"
        ));
        let program = self.programs.edgecore.clone();
        let edge = Edge { process: Mutex::default(), program, folder, relay, host };
        edge.restart();
        edge.wait_for_log("connect to cloud access successful", 1);
        edge
    }
}

/// Hides `/var/lib`, and puts a layer over `/etc` that takes the writes.
fn mount_private_folders() {
    let [upper, work] = ["etc-upper", "etc-work"].map(path);
    [&upper, &work].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let layers = format!("lowerdir=/etc,upperdir={},workdir={}", upper.display(), work.display());
    let layers = CString::new(layers).unwrap();
    mount("overlay", "/etc", "overlay", MountFlags::empty(), &*layers).unwrap();
    mount("tmpfs", "/var/lib", "tmpfs", MountFlags::empty(), None).unwrap();
}

pub struct Edge {
    process: Mutex<Option<Process>>,
    program: PathBuf,
    folder: PathBuf,
    relay: Relay,
    host: Host,
}

impl Edge {
    fn log(&self) -> String {
        self.process.lock().unwrap().as_ref().unwrap().log()
    }

    fn wait_for_log(&self, text: &str, count: usize) {
        eventually_with_backoff(text, || {
            (self.log().matches(text).count() >= count).then_some(()).ok_or(())
        });
    }
}

impl PlatformProxy for Edge {
    fn go_offline(&self) {
        self.relay.shared.is_cut.store(true, Relaxed);
        for socket in self.relay.shared.sockets.lock().unwrap().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        let connections = self.log().matches("connect to cloud access successful").count();
        self.wait_for_log("connection is broken", connections);
    }

    fn go_online(&self) {
        self.relay.shared.is_cut.store(false, Relaxed);
    }

    fn lose_store(&self) {
        *self.process.lock().unwrap() = None;
        fs::remove_file(self.folder.join("store.db")).unwrap();
        self.restart();
    }
}

impl EdgeCore for Edge {
    fn restart(&self) {
        let mut command = self.host.command(&self.program);
        command.env_clear().current_dir(&self.folder).arg("--config=edgecore.yaml");
        *self.process.lock().unwrap() = None;
        *self.process.lock().unwrap() = Some(self.host.spawn("edgecore", &mut command));
        let address = at(Platform::MetaServer.address());
        eventually_with_backoff("MetaServer listen", || self.host.connect(address));
    }

    fn throttle(&self, bits_per_second: u32) {
        self.relay.shared.bits_per_second.store(bits_per_second, Relaxed);
    }

    fn take_bytes(&self) -> u64 {
        let printed = self.host.nft("reset counter ip edgecore traffic");
        let printed: Value = serde_json::from_str(&printed).unwrap();
        let mut entries = printed["nftables"].as_array().unwrap().iter();
        entries.find_map(|entry| entry["counter"]["bytes"].as_u64()).unwrap()
    }

    fn watches(&self) -> Vec<String> {
        let log = self.log();
        let lines =
            log.lines().filter(|line| line.contains("reststorage") && line.contains("watch"));
        lines
            .filter_map(|line| Some(line.split_once("(/")?.1.split_once(')')?.0))
            .map(|path| format!("/{path}"))
            .collect()
    }
}

/// Carries one EdgeCore's connection to CloudCore, so that it can be cut or slowed.
struct Relay {
    address: SocketAddr,
    listener: TcpListener,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    is_cut: AtomicBool,
    /// Zero means no limit.
    bits_per_second: AtomicU32,
    sockets: Mutex<Vec<TcpStream>>,
}

impl Relay {
    fn start() -> Self {
        let (listener, shared) =
            (TcpListener::bind("10.0.0.1:0").unwrap(), Arc::<Shared>::default());
        let (accepting, state) = (listener.try_clone().unwrap(), shared.clone());
        thread::spawn(move || {
            while let Ok((edge, _)) = accepting.accept() {
                let cloud =
                    TcpStream::connect(WEBSOCKET).ok().filter(|_| !state.is_cut.load(Relaxed));
                let Some(cloud) = cloud else { continue };
                for (from, to) in [(&edge, &cloud), (&cloud, &edge)] {
                    let [from, to, kept] =
                        [from, to, from].map(|socket| socket.try_clone().unwrap());
                    state.sockets.lock().unwrap().push(kept);
                    let state = state.clone();
                    thread::spawn(move || state.carry(from, to));
                }
            }
        });
        Self { address: listener.local_addr().unwrap(), listener, shared }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

impl Shared {
    fn carry(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = [0; 4096];
        let _ = to.set_nodelay(true);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if let rate @ 1.. = self.bits_per_second.load(Relaxed) {
                thread::sleep(Duration::from_secs(8 * length as u64) / rate);
            }
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}

//! Keeps the TC programs attached to the node's network devices, and retries when that fails.

use std::time::Instant;

use tracing::error;

use super::RETRY_AFTER;
use crate::{
    cluster::Pods,
    datapath::{Datapath, DeviceFailure, Table},
    network::Network,
};

#[derive(Default)]
pub struct Devices {
    pub network: Network,
    /// The outcome of the last attempt to attach, if it failed.
    pub failure: Option<DeviceFailure>,
    next_attach: Option<Instant>,
}

impl Devices {
    pub fn set_network(&mut self, network: Network) {
        self.network = network;
        self.attach_soon();
    }

    pub fn attach_soon(&mut self) {
        self.next_attach = Some(Instant::now());
    }

    /// A device that waits for its pod's CNI plugins can be attached once the runtime has the pod.
    pub fn set_pods(&mut self, datapath: &mut Datapath, pods: Option<&Pods>) {
        let pods = pods.into_iter().flatten();
        datapath
            .set_started_pods(pods.flat_map(|(&pod, ips)| ips.iter().map(move |&ip| (ip, pod))));
        if datapath.next_device_due().is_some() {
            self.attach_soon();
        }
    }

    pub fn next_attach(&self) -> Option<Instant> {
        self.next_attach
    }

    /// Whether an uplink has no programs, so that outside clients may not be served.
    pub fn lacks_an_uplink(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.affects_uplink)
    }

    /// Attaches the socket hooks and the TC programs for the first time.
    pub fn activate(
        &mut self,
        datapath: &mut Datapath,
        table: Option<&mut Table>,
    ) -> anyhow::Result<()> {
        let failure = datapath.activate(&self.network, table)?;
        self.note_outcome(datapath, failure);
        Ok(())
    }

    /// Returns whether it made an attempt.
    pub fn attach_if_due(&mut self, datapath: &mut Datapath) -> bool {
        let is_due = self.next_attach.is_some_and(|due| due <= Instant::now());
        if is_due {
            let failure = datapath.sync_devices(&self.network);
            self.note_outcome(datapath, failure);
        }
        is_due
    }

    /// A failure that repeats is logged only once.
    fn note_outcome(&mut self, datapath: &Datapath, failure: Option<DeviceFailure>) {
        let retry = failure.as_ref().map(|_| Instant::now() + RETRY_AFTER);
        self.next_attach = retry.or(datapath.next_device_due());
        if let Some(DeviceFailure { message, .. }) = &failure
            && self.failure.as_ref().is_none_or(|earlier| earlier.message != *message)
        {
            error!("{message}");
        }
        self.failure = failure;
    }
}

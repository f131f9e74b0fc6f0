//! Checks that the pins and the attached programs are as the agent left them, and restores them.
//!
//! The kernel announces neither a detached link nor a file system that has gone, so the agent has
//! to poll. One check takes one system call for each pin of a map, two for each socket hook, and
//! one for each TCX link. Filters are read only after a notification.

use tracing::warn;

use super::{Datapath, loader::pins::InUse};
use crate::network::Network;

/// Damage that could not be repaired.
#[derive(Clone, PartialEq)]
pub struct Damage {
    pub message: String,
    /// If this is false, traffic is served now, but would not be after the agent stops.
    pub affects_traffic: bool,
}

pub struct Findings {
    pub damage: Option<Damage>,
    /// Whether some device has lost its programs, which [`Datapath::sync_devices`] restores.
    pub needs_device_sync: bool,
}

impl Datapath {
    /// Restores the lost pins and hooks, and logs each repair. Call it only after
    /// [`Self::activate`]. It fails only if another agent has taken the node over, which is
    /// possible while the pin folder is missing.
    pub fn audit(&mut self, network: &Network) -> anyhow::Result<Findings> {
        let mut needs_device_sync = self.devices.audit(network);
        let folder = match self.pins.restore_folder() {
            Err(error) if error.is::<InUse>() => {
                return Err(error.context("another process has replaced the pin folder"));
            }
            outcome => outcome,
        };
        if let Ok(true) = folder {
            warn!("something else has removed the pin folder; made it again");
            self.devices.forget_attachments();
            needs_device_sync = true;
        }
        let hooks = self.restore_hooks();
        let pins = folder.and_then(|_| self.restore_pins());
        let worst = hooks.err().map(|error| (error, true)).or(pins.err().map(|e| (e, false)));
        let damage = worst.map(|(error, affects_traffic)| Damage {
            message: format!("{error:#}"),
            affects_traffic,
        });
        Ok(Findings { damage, needs_device_sync })
    }

    /// One hook's failure does not stop the others, since each serves calls of its own.
    fn restore_hooks(&mut self) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        for hook in self.hooks.iter_mut().filter(|hook| !hook.is_attached()) {
            let name = hook.name();
            match hook.attach_again(&mut self.ebpf, &self.cgroup) {
                Ok(()) => warn!("something else has detached the hook {name}; attached it again"),
                Err(error) => {
                    outcome = outcome.and(Err(error.context(format!("cannot attach {name} again"))))
                }
            }
        }
        outcome
    }

    fn restore_pins(&mut self) -> anyhow::Result<()> {
        let lost = self.map_pins.iter().filter(|(_, pin)| !pin.is_intact());
        let (mut restored, mut outcome) = (Vec::new(), Ok(()));
        let mut note = |name: &str, result: anyhow::Result<()>| match result {
            Ok(()) => restored.push(name.to_owned()),
            Err(error) => outcome = Err(error),
        };
        for name in Vec::from_iter(lost.map(|(name, _)| name.clone())) {
            note(&name, self.pin(&name));
        }
        for hook in self.hooks.iter_mut().filter(|hook| !hook.is_pinned()) {
            note(hook.name(), hook.pin_again());
        }
        if !restored.is_empty() {
            warn!("some pins were lost; pinned {} again", restored.join(", "));
        }
        outcome
    }
}

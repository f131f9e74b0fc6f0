//! Audits the datapath at intervals, and works out from what is damaged whether the node is healthy
//! and may hold the pool's addresses.

use std::time::{Duration, Instant};

use tracing::{error, info};

use super::{Agent, Kernel, packet_path::PacketPath};
use crate::datapath::{Damage, Findings};

/// This leaves time to mend any damage within five seconds, and seldom wakes an idle agent.
const INTERVAL: Duration = Duration::from_secs(3);

pub struct Audit {
    pub due: Instant,
    /// What the last audit could not mend.
    damage: Option<Damage>,
    /// What [`Kernel::can_serve`] returned when the peers were last told.
    pub could_serve: bool,
}

impl Default for Audit {
    fn default() -> Self {
        Self { due: Instant::now() + INTERVAL, damage: None, could_serve: true }
    }
}

impl Agent {
    /// Returns whether [`Self::reconcile`] has anything to do as a result.
    pub(super) fn audit(&mut self) -> anyhow::Result<bool> {
        self.kernel.audit.due = Instant::now() + INTERVAL;
        // Until the agent serves, there is nothing of its own to repair.
        if !self.is_serving() {
            return Ok(false);
        }
        let Kernel { datapath, devices, audit, .. } = &mut self.kernel;
        let Findings { damage, needs_device_sync } = datapath.audit(&devices.network)?;
        if needs_device_sync {
            devices.attach_soon();
        }
        let has_changed = damage != audit.damage;
        match damage.as_ref() {
            _ if !has_changed => {}
            Some(damage) => {
                error!("the node is unhealthy until this is mended: {}", damage.message)
            }
            None => info!("the hooks and pins are whole again"),
        }
        audit.damage = damage;
        Ok(has_changed || needs_device_sync)
    }
}

impl Kernel {
    /// Describes what is damaged and not mended yet, apart from the devices.
    pub fn damage(&self) -> impl Iterator<Item = &str> {
        let table = self.packet_path.as_ref().and_then(PacketPath::table_damage);
        self.audit.damage.iter().map(|damage| damage.message.as_str()).chain(table)
    }

    /// Whether the node may hold addresses and take outside clients from its peers. Damage that the
    /// first repair mends does not count, because moving an address would break more connections
    /// than the damage does.
    pub fn can_serve(&self) -> bool {
        !self.devices.lacks_an_uplink()
            && !self.audit.damage.as_ref().is_some_and(|damage| damage.affects_traffic)
            && !self.packet_path.as_ref().is_some_and(PacketPath::cannot_keep_table)
    }
}

//! The one loop that changes the agent's state. Other tasks and threads only send it events.

use std::time::Duration;

use anyhow::Context;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};
use tracing::info;

use super::Agent;
use crate::{
    admin::{control::PendingRequest, metrics::Scrape},
    network::Network,
    peers::{Departure, News},
    source::Update,
};

/// How many updates may wait, which is also the most that one pass over the maps takes in.
pub const MAX_UPDATES: usize = 256;
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// Why the agent has stopped.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Signal,
    DisableFile,
}

pub struct Events {
    pub updates: mpsc::Receiver<Update>,
    pub networks: watch::Receiver<Network>,
    pub questions: mpsc::Receiver<PendingRequest>,
    pub scrapes: mpsc::Receiver<Scrape>,
}

impl Agent {
    pub(super) async fn run_until(
        &mut self,
        ending: impl Future<Output = Ending>,
        Events { mut updates, mut networks, mut questions, mut scrapes }: Events,
    ) -> anyhow::Result<Ending> {
        let (mut ending, mut batch) = (std::pin::pin!(ending), Vec::new());
        loop {
            self.admin.healthz.note_heartbeat();
            let timer = self.next_timer().map(Instant::from);
            let history_due = self.admin.recorder.history.next_save();
            tokio::select! {
                ending = &mut ending => return Ok(ending),

                // Changes in the cluster.
                received = updates.recv_many(&mut batch, MAX_UPDATES) => {
                    anyhow::ensure!(received > 0, "the source of the cluster state has stopped");
                    batch.drain(..).try_for_each(|update| self.take_update(update))?;
                }
                Some(answer) = self.inputs.node_reader.next(&self.inputs.state) => {
                    self.inputs.take_node(&self.planner, answer);
                }
                Ok(()) = self.inputs.runtime.pods.changed() => self.take_pods(),
                Some(news) = async { Some(self.inputs.pool.as_mut()?.link.news().await) } => {
                    match news.context("the link to the peers has stopped")? {
                        News::View => self.inputs.take_peers(&self.planner),
                        News::Question => self.answer_peers(),
                    }
                }

                // Notifications from the kernel.
                changed = networks.changed() => {
                    changed.context("the watch of the network devices has stopped")?;
                    self.set_network(networks.borrow_and_update().clone());
                }
                Some(notice) = async {
                    Some(self.kernel.packet_path.as_ref()?.watch.next().await)
                } => {
                    let notice = notice.context("cannot watch nftables")?;
                    // Until the agent serves, there is nothing of its own to repair.
                    if self.is_serving() && let Some(path) = &mut self.kernel.packet_path {
                        path.note_table_change(notice);
                    }
                }
                Some(waited) = async { Some(self.health.as_mut()?.wait().await) } => {
                    waited.context("cannot read the kernel's health events")?;
                }

                // Operators.
                Some(question) = questions.recv() => self.answer(question),
                Some(scrape) = scrapes.recv() => drop(scrape.send(self.scrape())),
                events = self.admin.tracer.wait() => {
                    let (state, reconciler) = (&self.inputs.state, &mut self.applier.reconciler);
                    self.admin.tracer.send(&events, &self.planner, state, reconciler);
                }

                // Timers.
                Some(saver) = async {
                    let saver = self.inputs.saver.as_mut()?;
                    saver.wait().await;
                    Some(saver)
                } => saver.save(&self.inputs.state),
                () = sleep_until_some(history_due) => drop(self.admin.recorder.history.save()),
                () = sleep_until_some(timer) => {}
                // This timer always runs, so it also keeps the heartbeat going.
                () = sleep_until(self.kernel.audit.due.into()) => {
                    if !self.audit()? {
                        continue;
                    }
                }
            }
            self.reconcile();
        }
    }

    /// Leaves the pool, and saves what the next agent needs unless the node is being disabled.
    pub(super) async fn stop(&mut self, ending: Ending) {
        let departure = match ending {
            Ending::Signal => Departure::Restart,
            Ending::DisableFile => Departure::Withdrawal,
        };
        self.inputs.pool.take().into_iter().for_each(|pool| pool.link.leave(departure));
        if ending == Ending::DisableFile {
            return;
        }
        if let Some(saver) = &mut self.inputs.saver {
            let _ = timeout(LAST_SAVE_TIMEOUT, saver.flush(&self.inputs.state)).await;
        }
        let history = &mut self.admin.recorder.history;
        if history.next_save().is_some() {
            let _ = timeout(LAST_SAVE_TIMEOUT, history.save()).await;
        }
        info!("stopping; Services stay as they are until `nearside cleanup`");
    }
}

/// Never returns if there is no deadline.
async fn sleep_until_some(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

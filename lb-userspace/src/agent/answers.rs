//! Answers the control socket and the scrapes.

use std::time::Duration;

use super::{Agent, pool::Pool, survey};
use crate::{
    control::{AgentStatus, Owner, Question, Request, ServiceName},
    memory,
    metrics::Sample,
};

impl Agent {
    pub(super) fn answer(&mut self, Question { request, answers }: Question) {
        match request {
            Request::Owners => {
                answers.send(Ok(self.owners()));
                memory::release_unused();
            }
            Request::Status => _ = answers.send(Ok(self.status())),
            Request::Trace(only) => self.tracer.add(answers, only, &mut self.applier.reconciler),
            Request::Explain { subject, probes } => {
                let explanation = self.explain(&subject);
                let (client, topology) = (self.client.clone(), self.planner.topology.clone());
                let unknown = explanation
                    .iter()
                    .flat_map(|e| survey::unknown_nodes(e, &self.state))
                    .collect();
                tokio::spawn(async move {
                    let mut explanation = explanation;
                    if let Ok(explanation) = &mut explanation {
                        survey::find_pools(explanation, unknown, client, &topology).await;
                        if probes {
                            survey::probe(explanation).await;
                        }
                    }
                    answers.send(explanation);
                });
            }
        }
    }

    fn owners(&self) -> Vec<Owner> {
        let owners = self.state.frontends().into_iter().filter_map(|frontend| {
            let claim = self.planner.owner(&self.state, &frontend)?;
            Some(Owner {
                frontend: bytemuck::cast(frontend),
                service: ServiceName::new(claim.service, claim.port),
                kind: claim.kind.name().into(),
                connections: self.applier.reconciler.tally.of(&frontend).copied(),
            })
        });
        owners.collect()
    }

    pub(super) fn pool_of(&self, node: &str) -> Option<String> {
        self.planner.topology.pool_of(self.state.node(node)?).map(Into::into)
    }

    fn status(&self) -> AgentStatus {
        let node = self.planner.topology.node.as_str();
        let attached = self.network.devices.iter().filter(|d| self.datapath.is_attached_to(d));
        let serving_from = match (self.is_serving, &self.listing) {
            (false, _) => "nothing",
            (true, Some(_)) => "snapshot",
            (true, None) => "list",
        };
        AgentStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            node: node.into(),
            pool: self.pool_of(node),
            started: self.journal.metrics.started,
            healthy: self.healthz.is_healthy(),
            source: self.journal.source.clone(),
            serving_from: serving_from.into(),
            data_age_seconds: self.healthz.data_age().as_ref().map(Duration::as_secs),
            services: self.state.service_count(),
            runtime_connected: self.runtime.pods.borrow().is_some(),
            devices: attached.map(|device| device.name.clone()).collect(),
            device_failure: self.device_failure.as_ref().map(|failure| failure.message.clone()),
            warnings: self.warnings(),
            ejected: self.state.ejected().iter().map(ToString::to_string).collect(),
            problems: self.journal.problems.iter().map(ToString::to_string).collect(),
            peers: self.pool.as_ref().map(Pool::status),
            history: self.journal.history.episodes().into(),
        }
    }

    pub(super) fn scrape(&self) -> anyhow::Result<String> {
        let sample = Sample {
            tally: &self.applier.reconciler.tally,
            is_healthy: self.healthz.is_healthy(),
            data_age: self.healthz.data_age(),
            services: self.state.service_count(),
            ejected: self.state.ejected().len(),
            probes: self.monitor.as_ref().map_or(0, |monitor| monitor.probes_sent),
            pool: self.pool.as_ref().map(|pool| (pool.status(), self.state.own_node().as_str())),
        };
        self.journal.metrics.render(&self.inspector, &sample)
    }
}

//! Answers the commands that ask the agent over its control socket, and Prometheus's scrapes.

use std::time::Duration;

use super::{Agent, ServingFrom, packet_path::PacketPath, pool::Pool};
use crate::{
    admin::{
        control::{AgentStatus, Owner, PendingRequest, Request, ServiceName},
        metrics::Sample,
    },
    cluster::Service,
    util::memory,
};

impl Agent {
    pub(super) fn answer(&mut self, PendingRequest { request, answers }: PendingRequest) {
        match request {
            Request::Owners => {
                answers.send(Ok(self.owners()));
                memory::release_unused();
            }
            Request::Status => _ = answers.send(Ok(self.status())),
            Request::Pool => self.survey_pool(answers),
            Request::Trace(only) => {
                self.admin.tracer.add(answers, only, &mut self.applier.reconciler)
            }
            Request::Explain { subject, probes } => self.explain(&subject, probes, answers),
        }
    }

    fn owners(&self) -> Vec<Owner> {
        let owners = self.inputs.state.frontends().into_iter().filter_map(|frontend| {
            let claim = self.planner.owner(&self.inputs.state, &frontend)?;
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
        self.planner.topology.pool_of(self.inputs.state.node(node)?).map(Into::into)
    }

    fn status(&self) -> AgentStatus {
        let node = self.planner.topology.node.as_str();
        let attached = self
            .kernel
            .devices
            .network
            .devices
            .iter()
            .filter(|d| self.kernel.datapath.is_attached_to(d));
        let serving_from = match self.serving_from {
            ServingFrom::Nothing => "nothing",
            ServingFrom::Snapshot => "snapshot",
            ServingFrom::List => "list",
        };
        // A refused Service stays on the list, however many problems have been reported since.
        let recent = &self.admin.recorder.problems;
        let refused = self.inputs.state.services().filter_map(Service::size_problem);
        let problems = recent.iter().cloned().chain(refused.filter(|p| !recent.contains(p)));
        AgentStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            node: node.into(),
            pool: self.pool_of(node),
            started: self.admin.recorder.metrics.started,
            healthy: self.admin.healthz.is_healthy(),
            source: self.admin.recorder.source.clone(),
            serving_from: serving_from.into(),
            data_age_seconds: self.admin.healthz.data_age().as_ref().map(Duration::as_secs),
            services: self.inputs.state.service_count(),
            runtime_connected: self.inputs.runtime.pods.borrow().is_some(),
            devices: attached.map(|device| device.name.clone()).collect(),
            device_failure: self
                .kernel
                .devices
                .failure
                .as_ref()
                .map(|failure| failure.message.clone()),
            damage: self.kernel.damage().map(Into::into).collect(),
            warnings: self
                .kernel
                .packet_path
                .iter()
                .flat_map(PacketPath::warnings)
                .chain(self.inputs.pool.iter().flat_map(Pool::warnings))
                .collect(),
            ejected: self.inputs.state.ejected().iter().map(ToString::to_string).collect(),
            problems: problems.map(|problem| problem.to_string()).collect(),
            peers: self.inputs.pool.as_ref().filter(|pool| pool.is_in_use()).map(Pool::status),
            history: self.admin.recorder.history.incidents().into(),
        }
    }

    pub(super) fn scrape(&mut self) -> anyhow::Result<String> {
        let (planner, state) = (&self.planner, &self.inputs.state);
        let sample = Sample {
            unheld: self.unheld_addresses(),
            service_of: &|frontend| Some(planner.owner(state, frontend)?.service.name.clone()),
            pool_name: self.pool_of(state.own_node().as_str()),
            is_serving: self.is_serving(),
            tally: &mut self.applier.reconciler.tally,
            is_healthy: self.admin.healthz.is_healthy(),
            data_age: self.admin.healthz.data_age(),
            services: self.inputs.state.service_count(),
            ejected: self.inputs.state.ejected().len(),
            probes: self.health.as_ref().map_or(0, |monitor| monitor.probes_sent),
            pool: self
                .inputs
                .pool
                .as_ref()
                .filter(|pool| pool.is_in_use())
                .map(|pool| (pool.status(), self.inputs.state.own_node().as_str())),
        };
        self.admin.recorder.metrics.render(&self.admin.inspector, sample)
    }
}

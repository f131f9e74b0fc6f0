//! Pods with `hostNetwork: true`.

use crate::{Host, Node};

impl Node {
    pub fn host_network_pod(&self, name: &str) -> Host {
        self.twin(name, &self.cgroup.join("pods"))
    }
}

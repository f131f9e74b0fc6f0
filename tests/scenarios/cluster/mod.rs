//! Scenarios that run against a real etcd and kube-apiserver.

mod access;
mod addresses;
mod behind_platforms;
mod churn;
mod crashes;
mod differential;
mod dns;
mod failing_backends;
mod kubeconfig;
mod kubeedge;
mod late_lists;
mod locality;
mod meta_server;
mod offline;
mod openyurt;
mod platforms;
mod proxies;
mod relists;
mod service_ranges;
mod thin_uplink;
mod two_clusters;
mod uplink_return;
mod watches;

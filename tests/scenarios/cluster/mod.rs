//! Scenarios on real etcd and kube-apiserver.

mod access;
mod churn;
mod crashes;
mod differential;
mod dns;
mod locality;
mod offline;

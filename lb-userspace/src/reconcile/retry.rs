//! Remembers which writes to the kernel have failed, and when to try them again.

use std::{
    collections::HashMap,
    io,
    time::{Duration, Instant},
};

use lb_common::Address;

use super::FULL;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq)]
enum TableState {
    #[default]
    UpToDate,
    /// The last nftables transaction has failed, so the table lacks a change.
    Behind,
}

/// All failures share one timer, which the first of them starts.
#[derive(Default)]
pub struct Retries {
    /// The latest error of each frontend whose last write has failed.
    failed: HashMap<Address, io::ErrorKind>,
    table: TableState,
    due: Option<Instant>,
}

impl Retries {
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Starts the timer unless it is running. Later failures therefore never postpone a retry.
    pub fn schedule(&mut self, now: Instant) {
        self.due.get_or_insert(now + RETRY_INTERVAL);
    }

    /// If the timer has expired, stops it and returns the frontends to write again.
    pub fn take_due(&mut self, now: Instant) -> Vec<Address> {
        let has_expired = self.due.take_if(|due| *due <= now).is_some();
        if has_expired { self.failed_frontends().collect() } else { Vec::new() }
    }

    pub fn failed_frontends(&self) -> impl Iterator<Item = Address> {
        self.failed.keys().copied()
    }

    pub fn frontend_succeeded(&mut self, frontend: &Address) {
        self.failed.remove(frontend);
    }

    /// Returns true for the frontend's first failure in a row, which is the only one worth logging.
    pub fn frontend_failed(
        &mut self,
        frontend: Address,
        error: io::ErrorKind,
        now: Instant,
    ) -> bool {
        self.schedule(now);
        self.failed.insert(frontend, error).is_none()
    }

    /// After a failure the whole table must be written, which is costly. So a table that is behind
    /// waits for the timer, unless there are new changes.
    pub fn should_write_table(&self, has_changes: bool) -> bool {
        has_changes || self.table == TableState::UpToDate || self.due.is_none()
    }

    pub fn table_succeeded(&mut self) {
        self.table = TableState::UpToDate;
    }

    /// Returns true for the table's first failure in a row.
    pub fn table_failed(&mut self, now: Instant) -> bool {
        self.schedule(now);
        std::mem::replace(&mut self.table, TableState::Behind) == TableState::UpToDate
    }

    /// Whether the kernel lacks a change. A Service that does not fit in the maps is not counted,
    /// because one oversized Service must not make the whole node unhealthy.
    pub fn is_behind(&self) -> bool {
        self.table == TableState::Behind || self.failed.values().any(|&kind| kind != FULL)
    }

    pub fn has_hit_a_full_map(&self) -> bool {
        self.failed.values().any(|&kind| kind == FULL)
    }
}

#[cfg(test)]
mod tests {
    use lb_common::Protocol;

    use super::*;

    const NO_MEMORY: io::ErrorKind = io::ErrorKind::OutOfMemory;

    fn frontend(port: u16) -> Address {
        Address::new([10, 96, 0, 1].into(), port, Protocol::Tcp)
    }

    #[test]
    fn a_later_failure_does_not_postpone_the_retry_of_an_earlier_one() {
        let (mut retries, start) = (Retries::default(), Instant::now());
        retries.frontend_failed(frontend(1), NO_MEMORY, start);
        retries.frontend_failed(frontend(2), NO_MEMORY, start + RETRY_INTERVAL / 2);
        assert_eq!(retries.take_due(start + RETRY_INTERVAL / 2), []);
        assert_eq!(retries.take_due(start + RETRY_INTERVAL).len(), 2);
        assert_eq!(retries.due(), None);
    }

    #[test]
    fn a_frontend_that_has_since_been_written_is_not_retried() {
        let (mut retries, start) = (Retries::default(), Instant::now());
        retries.frontend_failed(frontend(1), NO_MEMORY, start);
        assert!(retries.is_behind());
        retries.frontend_succeeded(&frontend(1));
        assert!(!retries.is_behind());
        assert_eq!(retries.take_due(start + RETRY_INTERVAL), []);
    }

    #[test]
    fn only_the_first_failure_in_a_row_is_reported() {
        let (mut retries, now) = (Retries::default(), Instant::now());
        for _ in 0..2 {
            let reported = [(); 2].map(|()| retries.frontend_failed(frontend(1), NO_MEMORY, now));
            assert_eq!(reported, [true, false]);
            assert_eq!([(); 2].map(|()| retries.table_failed(now)), [true, false]);
            retries.frontend_succeeded(&frontend(1));
            retries.table_succeeded();
        }
    }

    #[test]
    fn a_full_map_is_retried_but_does_not_put_the_node_behind() {
        let (mut retries, start) = (Retries::default(), Instant::now());
        retries.frontend_failed(frontend(1), FULL, start);
        assert!(retries.has_hit_a_full_map() && !retries.is_behind());
        assert_eq!(retries.take_due(start + RETRY_INTERVAL), [frontend(1)]);
    }

    #[test]
    fn a_failed_table_waits_for_the_timer_or_for_a_change() {
        let (mut retries, start) = (Retries::default(), Instant::now());
        assert!(retries.should_write_table(false));
        retries.table_failed(start);
        assert!(retries.is_behind());
        assert_eq!([false, true].map(|changes| retries.should_write_table(changes)), [false, true]);
        retries.take_due(start + RETRY_INTERVAL);
        assert!(retries.should_write_table(false));
    }
}

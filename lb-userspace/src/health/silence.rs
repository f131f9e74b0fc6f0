//! Decides when the silence of a UDP server of unknown protocol is worth a probe. Some servers
//! answer only a few of their datagrams, and a probe can show no more than that their pod is still
//! there.

/// Counts the kernel's reports of silence, which come at least 0.7 s apart.
#[derive(Debug, Default)]
pub struct Silence {
    reports: u32,
    /// The two longest runs of reports that have ended with an answer. One alone may have been a
    /// fault.
    longest: u32,
    usual: u32,
}

impl Silence {
    /// Returns true once the silence is twice as long as usual, and then less and less often.
    pub fn needs_a_probe(&mut self) -> bool {
        self.reports = self.reports.saturating_add(1);
        self.reports.saturating_sub(self.usual.saturating_mul(2)).is_power_of_two()
    }

    pub fn end_with_an_answer(&mut self) {
        let reports = std::mem::take(&mut self.reports);
        (self.usual, self.longest) =
            (self.usual.max(reports.min(self.longest)), self.longest.max(reports));
    }

    /// A silence that has ended in an ejection says nothing about how often the server usually
    /// answers.
    pub fn forget(&mut self) {
        self.reports = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn probes(silence: &mut Silence, reports: u32) -> usize {
        let probes = (0..reports).filter(|_| silence.needs_a_probe()).count();
        silence.end_with_an_answer();
        probes
    }

    #[test]
    fn a_server_that_answers_only_sometimes_is_probed_only_at_first_and_when_it_stops() {
        let mut silence = Silence::default();
        assert_eq!([10, 10].map(|reports| probes(&mut silence, reports)), [4, 4]);
        assert!((0..1000).all(|round| probes(&mut silence, round % 21) == 0));
        assert_eq!(probes(&mut silence, 100_000), 17);
    }

    #[test]
    fn one_long_pause_does_not_hide_the_next() {
        let mut silence = Silence::default();
        probes(&mut silence, 1000);
        assert!(silence.needs_a_probe());
    }
}

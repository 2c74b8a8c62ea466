//! Which rules the pipeline last ran with, and from which offset of the control topic.
//!
//! `apply` authorizes one transition: from the rules in force at its request to those in its config. The request
//! expires when any other rules come into force, so a config that is rolled back later cannot reuse it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RulesVersion {
    /// The hash of the config's rules.
    pub hash: u64,
    /// The end of the control topic when these rules came into force.
    pub start_offset: i64,
    /// The `start_offset` of the rules that these replaced. Authorizations below it have expired.
    pub previous_start_offset: i64,
}

impl RulesVersion {
    /// The version for a session whose rules have `hash`, and that starts when the control topic ends at `end_offset`.
    pub fn from_previous(previous: Option<Self>, hash: u64, end_offset: i64) -> Self {
        // A control topic that ends before `start_offset` was recreated, so the stored offsets do not apply to it.
        match previous.filter(|previous| previous.start_offset <= end_offset) {
            Some(previous) if previous.hash == hash => previous,
            previous => {
                let previous_start_offset = previous.map_or(0, |previous| previous.start_offset);
                Self { hash, start_offset: end_offset, previous_start_offset }
            }
        }
    }

    pub fn is_authorization_current(&self, request_offset: i64) -> bool {
        request_offset >= self.previous_start_offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each session is a hash and an end offset.
    fn run_sessions(sessions: &[(u64, i64)]) -> RulesVersion {
        let advance = |previous, &(hash, end_offset)| Some(RulesVersion::from_previous(previous, hash, end_offset));
        sessions.iter().fold(None, advance).unwrap()
    }

    #[test]
    fn an_authorization_survives_restarts_and_expires_with_other_rules() {
        let is_current = |sessions| run_sessions(sessions).is_authorization_current(5);
        assert!(is_current(&[(1, 3), (1, 7), (2, 8), (2, 9)]));
        assert!(!is_current(&[(1, 3), (2, 6), (1, 6), (2, 6)]));
        assert!(!is_current(&[(1, 3), (3, 6), (2, 6)]));
    }

    #[test]
    fn a_recreated_control_topic_resets_the_offsets() {
        assert!(run_sessions(&[(1, 30), (2, 40), (3, 1)]).is_authorization_current(0));
    }
}

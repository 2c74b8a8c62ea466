use xxhash_rust::xxh3::xxh3_64;

use super::*;
use crate::model::lsn::Lsn;
use crate::model::takeover::StreamPosition;

const START_LSN: Lsn = Lsn(100);

/// Parses words of the form `OP:KEY:VALUE@LSN`. `OP` is `c`, `u`, `d`, or `x` for a tombstone. Later parts are optional.
fn parse_records(text: &str) -> Vec<BacklogRecord> {
    let records = text.split_whitespace().zip(1..).map(|(word, event_number)| {
        let (word, lsn) = word.split_once('@').map_or((word, None), |(word, lsn)| (word, lsn.parse().ok().map(Lsn)));
        let mut parts = word.split(':');
        let (op, key, value) = (parts.next().unwrap(), parts.next().filter(|key| !key.is_empty()), parts.next());
        let fingerprint = RecordFingerprint {
            key_hash: key.map(|key| xxh3_64(key.as_bytes())),
            is_tombstone: op == "x",
            lsn,
            content_hash: xxh3_64(value.unwrap_or_default().as_bytes()),
        };
        let row_delta = if key.is_some() { i8::from(op == "c") - i8::from(op == "d") } else { 0 };
        BacklogRecord { position: StreamPosition { event_number, ..StreamPosition::default() }, fingerprint, row_delta }
    });
    records.collect()
}

fn match_backlog(tails: &str, backlog: &str) -> TailMatch {
    match_with_rules(tails, backlog, MatchRules { start_lsn: START_LSN, requires_contiguous_match: false })
}

/// `|` separates the partitions in `tails`.
fn match_with_rules(tails: &str, backlog: &str, rules: MatchRules) -> TailMatch {
    let parse_tail = |text| PartitionTail {
        records: parse_records(text).iter().map(|record| record.fingerprint).collect(),
        ..PartitionTail::default()
    };
    let mut matcher = TailMatcher::new(&Vec::from_iter(tails.split('|').map(parse_tail)), rules);
    parse_records(backlog).into_iter().for_each(|record| matcher.add_record(record));
    matcher.get_match()
}

#[test]
fn every_prefix_of_a_backlog_with_lsns_is_found() {
    // A key change, a COPY, a transaction with lower LSNs, and deletes that are only a tombstone.
    let backlog = "x:z u:a@110 d:a@120 x:a c:b@120 c:c@130 c:d@130 c:e@130 u:c@105 x:c x:d c:c@140 x:c";
    let words = Vec::from_iter(backlog.split(' '));
    for sent_count in 0..=words.len() {
        let result = match_backlog(&format!("c:z@80 x:z c:z@85 c:a@90 {}", words[..sent_count].join(" ")), backlog);
        assert_eq!(result.sent_count, sent_count as u64);
        assert!(!(result.may_repeat || result.has_interrupted_replay || result.has_other_keys), "{sent_count}");
    }
}

#[test]
fn a_replay_after_a_restart_does_not_move_the_match() {
    let result = match_backlog("u:a@110 u:a@120 u:b@130 u:a@110", "u:a@110 u:a@120 u:b@130 u:a@140");
    assert_eq!((result.sent_count, result.has_interrupted_replay), (3, true));
    let result = match_backlog("c@110 c@120 c@120 c@110 c@120", "c@110 c@120 c@120 c@120 c@120");
    assert_eq!(result.sent_count, 3);
}

#[test]
fn a_replay_within_a_keyless_copy_is_not_counted_twice() {
    let result = match_backlog("c::1@110 c::2@110 c::1@110", "c::1@110 c::2@110 c::3@110");
    assert_eq!(result.sent_count, 2);
}

#[test]
fn a_contiguous_match_ends_at_a_change_that_debezium_has_missed() {
    let rules = MatchRules { start_lsn: START_LSN, requires_contiguous_match: true };
    let result = match_with_rules("u:a@110 u:c@130", "u:a@110 u:b@120 u:c@130", rules);
    assert_eq!((result.sent_count, result.may_repeat), (1, true));
}

#[test]
fn an_unmarked_snapshot_record_is_not_the_first_change() {
    assert_eq!(match_backlog("c:a:old@100", "u:a:new@100"), TailMatch::default());
}

#[test]
fn other_key_bytes_for_the_same_change_are_reported() {
    assert!(match_backlog("c:a@110", "c:b@110").has_other_keys);
}

#[test]
fn keyless_records_in_several_partitions_can_have_gaps() {
    let result = match_backlog("c::1@110 c::4@130 | c::2@120", "c::1@110 c::2@120 c::3@125 c::4@130 c::5@140");
    let ranges = result.sent_ranges.iter().map(|range| (range.start().event_number, range.end().event_number));
    assert_eq!((Vec::from_iter(ranges), result.may_repeat), (vec![(1, 2), (4, 4)], false));
}

#[test]
fn content_decides_only_if_the_sequence_cannot_have_been_repeated() {
    for (tail, backlog, sent_count, may_repeat) in [
        ("u:z:0 u:a:1 c:b:1 u:a:2", "u:a:1 c:b:1 u:a:2 u:a:3", 3, false),
        ("u:z:0", "u:a:1 c:b:1", 0, false),
        ("", "u:a:1", 0, false),
        ("u:a:1 u:a:2", "u:a:1 u:a:2 u:a:1", 0, true),
        ("c:a:1 d:a:deleted", "c:a:1 d:a:deleted", 0, true),
        ("c::1", "c::1 c::1", 0, true),
        ("c:b:1 u:a:placeholder", "c:b:1 u:a:value", 0, true),
        ("c::1 | c::2", "c::3", 0, true),
    ] {
        let result = match_backlog(tail, backlog);
        assert_eq!((result.sent_count, result.may_repeat), (sent_count, may_repeat), "{tail} / {backlog}");
    }
}

#[test]
fn content_never_skips_a_record_that_was_not_written() {
    for seed in 0..2000 {
        let (mut rng, mut is_live) = (fastrand::Rng::with_seed(seed), [false; 2]);
        let history = (0..12).map(|_| {
            let key = rng.usize(..2);
            let op = if !is_live[key] { "c" } else { rng.choice(["u", "d"]).unwrap() };
            is_live[key] = op != "d";
            format!("{op}:{key}:{}{}", op == "d", rng.u8(..2))
        });
        let history = Vec::from_iter(history);
        let confirmed_count = rng.usize(..8);
        let sent_count = rng.usize(..=history.len() - confirmed_count);
        let result =
            match_backlog(&history[..confirmed_count + sent_count].join(" "), &history[confirmed_count..].join(" "));
        assert!(result.sent_count <= sent_count as u64, "seed {seed}");
        assert!(result.may_repeat || result.sent_count == sent_count as u64, "seed {seed}");
    }
}

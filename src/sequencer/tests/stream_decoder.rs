use super::fixture::{build_copy_data, build_message_frame};
use crate::model::checkpoint::Checkpoint;
use crate::model::lsn::Lsn;
use crate::sequencer::stream::{RelationCache, SourceTransaction, StreamDecoder, StreamEvent};

const TRANSACTION: SourceTransaction = SourceTransaction { commit_lsn: Lsn(50), commit_time: 100, xid: 7 };

fn build_keepalive(wal_end: u64) -> Vec<u8> {
    build_copy_data(&[&b"k"[..], &wal_end.to_be_bytes(), &[0; 8], &[1]].concat())
}

/// Returns the commit time that the decoder reports.
fn decode_commit(decoder: &mut StreamDecoder) -> Option<i64> {
    let frame = build_message_frame(&[b"C\0", &50_u64.to_be_bytes(), &51_u64.to_be_bytes(), &[0; 8]]);
    let Ok(Some(StreamEvent::Commit { commit_time })) = decoder.decode_frame(&mut &frame[..], 0) else {
        panic!("expected a commit")
    };
    commit_time
}

#[test]
fn keepalive_advances_the_lsn_only_between_transactions() {
    let mut decoder = StreamDecoder::default();
    decoder.decode_frame(&mut &build_keepalive(10)[..], 0).unwrap();
    decoder.begin_transaction(TRANSACTION, 130, 0);
    decoder.decode_frame(&mut &build_keepalive(90)[..], 0).unwrap();
    assert_eq!((decoder.get_lsn(), decoder.take_reply_request()), (Lsn(10), true));
    assert_eq!(decode_commit(&mut decoder), Some(100));
    assert_eq!((decoder.get_lsn(), decoder.get_send_delay_micros()), (Lsn(51), 30));
}

#[test]
fn commit_time_of_an_origin_is_not_reported() {
    let mut decoder = StreamDecoder::default();
    decoder.begin_transaction(TRANSACTION, 130, 0);
    decoder.decode_frame(&mut &build_message_frame(&[b"O", &[0; 8], b"origin\0"])[..], 0).unwrap();
    assert_eq!(decode_commit(&mut decoder), None);
}

#[test]
fn split_transaction_resumes_after_its_committed_messages() {
    let mut checkpoint = Checkpoint::default();
    // Each session processes `message_count` messages, and checkpoints inside the transaction.
    for (message_count, expected_new_count) in [(2, 2), (1, 0), (3, 1)] {
        let mut decoder = StreamDecoder::new(&checkpoint);
        decoder.begin_transaction(TRANSACTION, 130, 0);
        let mut new_count = 0;
        for _ in 0..message_count {
            new_count += u32::from(decoder.begin_message(0, 0).is_some());
            decoder.finish_message(Lsn(40));
        }
        decoder.update_checkpoint(&mut checkpoint, &RelationCache::default());
        assert_eq!((new_count, checkpoint.lsn), (expected_new_count, Some(Lsn(0))));
    }
}

use super::fixture::{
    FIRST_OID, build_change_frame, build_context, build_definition, build_message_frame, build_state,
};
use crate::model::checkpoint::Checkpoint;
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::PipelineState;
use crate::model::takeover::{SentRange, StreamPosition, Takeover};
use crate::sequencer::{FrameLimit, IoRequest, Sequencer, StepError};

/// A key, and whether the record is a tombstone.
type WrittenRecord = (Vec<u8>, bool);

/// The frames that a session from `start_lsn` receives. The transaction `n` commits at LSN `10 * n`.
fn build_stream(start_lsn: Lsn) -> Vec<Vec<u8>> {
    let text_column = |flag: u8, name: &[u8]| [&[flag], name, b"\0\0\0\0\x19\xff\xff\xff\xff"].concat();
    let relation: [&[u8]; 5] =
        [b"R", &FIRST_OID.to_be_bytes(), b"public\0t0\0d\0\x02", &text_column(1, b"id"), &text_column(0, b"note")];
    let mut frames = vec![build_message_frame(&relation)];
    for xid in (1u32..=2).filter(|xid| u64::from(xid * 10) >= start_lsn.0) {
        let commit_lsn = u64::from(xid * 10);
        frames.push(build_message_frame(&[b"B", &commit_lsn.to_be_bytes(), &[0; 8], &xid.to_be_bytes()]));
        for (markers, key) in [(b"IN", "a"), (b"DK", "a"), (b"IN", "b")] {
            frames.push(build_change_frame(markers, &format!("{key}{xid}"), Some("")));
        }
        frames.push(build_message_frame(&[
            b"C\0",
            &commit_lsn.to_be_bytes(),
            &(commit_lsn + 1).to_be_bytes(),
            &[0; 8],
        ]));
    }
    frames
}

fn create_sequencer(state: &PipelineState) -> Sequencer {
    Sequencer::new(build_context(), state.checkpoint.clone().unwrap(), state.clone())
}

fn process_frames(sequencer: &mut Sequencer, frames: &[Vec<u8>]) -> Vec<WrittenRecord> {
    let mut unread_frames = &frames.concat()[..];
    while let Err(step_error) = sequencer.process_frames(&mut unread_frames, FrameLimit::EndOfInput, 0) {
        match step_error {
            StepError::NeedsIo(IoRequest::RegisterSchemas(schemas)) => {
                schemas.iter().for_each(|(subject, schema)| sequencer.supply_schema(subject, schema, 2));
            }
            step_error => panic!("unexpected {step_error:?}"),
        }
    }
    let records = sequencer.get_batch_mut().iter_records();
    records.map(|record| (record.key.unwrap().to_vec(), record.value.is_none())).collect()
}

#[test]
fn sent_records_are_skipped_wherever_a_session_ends() {
    let mut initial_state = build_state([build_definition(0)]);
    initial_state.checkpoint = Some(Checkpoint { lsn: Some(Lsn(1)), ..Checkpoint::default() });
    let (mut tracer, stream) = (create_sequencer(&initial_state), build_stream(Lsn(1)));
    tracer.start_tracing();
    let (all_records, trace) = (process_frames(&mut tracer, &stream), tracer.take_trace().records);
    assert_eq!((all_records.len(), trace.len()), (8, 8));

    for (last_index, last) in trace.iter().enumerate() {
        for frame_count in 1..=stream.len() {
            let mut state = initial_state.clone();
            let range = SentRange { partition: Some(0), first: StreamPosition::default(), last: last.position };
            state.sent_ranges.insert(last.topic.clone(), vec![range]);
            state.checkpoint.as_mut().unwrap().takeover =
                Some(Takeover { last_sent_lsn: Some(last.position.commit_lsn), ..Takeover::default() });

            let mut records = Vec::new();
            for max_frame_count in [frame_count, stream.len()] {
                let (mut sequencer, frames) =
                    (create_sequencer(&state), build_stream(state.checkpoint.as_ref().unwrap().lsn.unwrap()));
                records.extend(process_frames(&mut sequencer, &frames[..max_frame_count.min(frames.len())]));
                sequencer.build_checkpoint().1.into_iter().for_each(|record| state.apply_record(record));
            }
            assert_eq!(records, all_records[last_index + 1..], "{last_index} records, {frame_count} frames");
            assert_eq!(state.checkpoint.unwrap().takeover.unwrap().last_sent_lsn, None);
        }
    }
}

#[test]
fn no_watermark_precedes_a_sent_record() {
    let mut state = build_state([build_definition(0)]);
    let takeover = Some(Takeover { last_sent_lsn: Some(Lsn(20)), ..Takeover::default() });
    state.checkpoint = Some(Checkpoint { lsn: Some(Lsn(1)), takeover, ..Checkpoint::default() });
    let (mut sequencer, stream) = (create_sequencer(&state), build_stream(Lsn(1)));
    let (first_transaction, second_transaction) = stream.split_at(6);
    for (frames, has_candidate) in [(first_transaction, false), (second_transaction, true)] {
        process_frames(&mut sequencer, frames);
        assert!(!sequencer.is_in_transaction());
        sequencer.request_watermark(0);
        sequencer.build_checkpoint();
        assert_eq!(sequencer.start_watermark_poll(), has_candidate);
    }
}

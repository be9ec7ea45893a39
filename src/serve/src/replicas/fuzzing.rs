//! Entry points for fuzzers.

use super::archive;
use super::state::{self, State};
use super::vote::{Said, Vote, first_difference};

const LIMIT: u32 = 1 << 20;

/// The records of a replica's changes, and also a tar to import. Says whether it was a state.
pub fn replica_state(input: &[u8]) -> bool {
    let votes =
        [input, &input[input.len() / 2..]].map(|it| Vote::new(Said::Changes(it.to_vec().into())));
    first_difference(&votes, 2);
    let reported = state::parse(input).and_then(|it| State::default().with(&it, LIMIT));
    let Ok(state) = reported.or_else(|_| archive::unpack(input, LIMIT)) else {
        return false;
    };
    let records = state::pieces(state.entries()).concat();
    assert_eq!(
        state::parse(&records).as_ref(),
        Ok(state.entries()),
        "it would be restored as another"
    );
    archive::pack(&state).expect("every state can be exported");
    true
}

/// For [`replica_state`].
pub fn replica_states() -> Vec<Vec<u8>> {
    let records = b"\x01\x01\xed\0\x01\0\0\0\0d\x02\x01\xa4\0\x06\0\0\0\x09d/filesome text\x03\x01\xff\0\x04\0\0\0\x06linkd/file";
    let state = state::parse(records).and_then(|it| State::default().with(&it, LIMIT));
    vec![
        records.into(),
        archive::pack(&state.expect("it is one")).expect("it is in memory"),
    ]
}

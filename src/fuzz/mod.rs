//! Checks that no external input makes a parser panic, or allocate out of proportion to the input's length.
//!
//! With the other tests, each target takes a few thousand seeded inputs. `./dev fuzz` runs them for longer with
//! coverage instrumentation, and adds each input that reaches a new branch to the corpus.

mod connect_avro;
mod json_targets;
pub(crate) mod mutations;
pub(crate) mod probes;
mod targets;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use cpu_time::ThreadTime;
use fastrand::Rng;

const INPUTS_PER_ROUND: usize = 3000;
const MAX_INPUT_BYTES: usize = 16 << 10;

fn read_env_number(name: &str) -> u64 {
    std::env::var(name).map_or(0, |number| number.parse().expect("the variable is an unsigned integer"))
}

/// `target` returns whether it accepted the input. It must accept every input in `corpus`.
fn fuzz_target(corpus: Vec<Vec<u8>>, target: impl Fn(&[u8]) -> bool) {
    fuzz_target_with_allowance(corpus, 64 << 10, target);
}

/// `target` may allocate `fixed_bytes` for any input.
fn fuzz_target_with_allowance(mut corpus: Vec<Vec<u8>>, fixed_bytes: usize, target: impl Fn(&[u8]) -> bool) {
    let run_input = |input: &[u8]| {
        let (result, peak_bytes) = probes::measure_peak_memory(|| catch_unwind(AssertUnwindSafe(|| target(input))));
        let is_accepted = result.unwrap_or_else(|_| panic!("a panic on {}", input.escape_ascii()));
        assert!(
            peak_bytes <= fixed_bytes + 256 * input.len(),
            "{peak_bytes} bytes allocated for {}",
            input.escape_ascii()
        );
        is_accepted
    };
    corpus.iter().for_each(|valid| assert!(run_input(valid), "{} was rejected", valid.escape_ascii()));
    let (mut rng, mut coverage) =
        (Rng::with_seed(read_env_number("FUZZ_SEED")), probes::BranchCoverage::from_unreached_branches());
    // CPU time, so that a busy machine does not shorten the run.
    let (start_time, time_limit) = (ThreadTime::now(), Duration::from_secs(read_env_number("FUZZ_SECONDS")));
    let (mut input_count, mut accepted_count) = (0, 0);
    while input_count == 0 || start_time.elapsed() < time_limit {
        let generate_mutant = |_| {
            let [valid, other] = [(); 2].map(|()| &corpus[rng.usize(..corpus.len())]);
            mutations::mutate_input(valid, other, &mut rng)
        };
        let inputs: Vec<_> =
            (0..INPUTS_PER_ROUND).map(generate_mutant).filter(|input| input.len() <= MAX_INPUT_BYTES).collect();
        input_count += inputs.len();
        accepted_count += inputs.iter().filter(|input| run_input(input)).count();
        // Reading every counter costs as much as many inputs, so only a round that reached a new branch is replayed.
        let mut new_branches = coverage.take_reached_branches();
        corpus.extend(inputs.into_iter().filter(|input| new_branches.is_reached_by(|| _ = run_input(input))));
    }
    println!(
        "{input_count} inputs in {:.0?}, {accepted_count} accepted, {} in the corpus",
        start_time.elapsed(),
        corpus.len()
    );
    assert!(0 < accepted_count && accepted_count < input_count);
}

//! Plays seeded sequences of random events, faults and crashes, and checks the engine against a reference model.
//!
//! A failure prints its seed and its events. `GPUFENCE_TEST_SEEDS=FIRST..END` plays other seeds than the fixed ones.

mod events;
mod reference;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use kernel::fence::Version;

use reference::World;

const SEEDS: Range<u64> = 0..100;
const EVENTS_PER_SEED: usize = 60;

#[test]
fn the_rules_hold_through_random_events_on_cgroup_v1() {
    seeds().for_each(|seed| play(Version::V1, seed));
}

#[test]
fn the_rules_hold_through_random_events_on_cgroup_v2() {
    seeds().for_each(|seed| play(Version::V2, seed));
}

/// Returns the seeds that the environment asks for, or else the fixed ones.
fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("GPUFENCE_TEST_SEEDS") else { return SEEDS };
    let (first, end) = range.split_once("..").expect("GPUFENCE_TEST_SEEDS should look like 0..1000");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Plays the sequence of one seed on a new host, and then ends all jobs.
fn play(version: Version, seed: u64) {
    let (mut world, mut history) = (World::new(version), Vec::new());
    let mut rng = Rng::with_seed(2 * seed + u64::from(version == Version::V2));
    // The engine can rebuild an entry only from a cgroup that it has made, so no sequence has both the scheduler's
    // own cgroups and lost entries.
    let has_scheduler_cgroups = seed % 3 == 0;
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        for _ in 0..EVENTS_PER_SEED {
            let event = events::choose(&mut rng, &world, has_scheduler_cgroups);
            let fault = events::choose_fault(&mut rng, &event);
            history.push(format!("{event:?} with the fault {fault:?}"));
            world.apply(&event, fault);
            world.check();
        }
        history.push("all jobs end, and the host is prepared again".to_owned());
        world.finish();
    }));
    assert!(outcome.is_ok(), "seed {seed} failed on {version:?}, after:\n{}", history.join("\n"));
}

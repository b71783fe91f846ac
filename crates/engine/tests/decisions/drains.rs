//! What a person's drain does, and how long it and the record of damage last.

use gpufence_engine::node::drains::Drain;
use gpufence_engine::{Blame, GpuProblem};
use kernel::fence::Version::V2;
use model::examples::mixed_node;
use model::inventory::{Inventory, Outlook};

use crate::host::{Host, job};

fn drain(reason: &str) -> Drain {
    Drain { by: "ana".into(), at: "2027-01-04T16:50:00Z".into(), reason: reason.into() }
}

/// Returns a node whose GPUs have these UUIDs, in the order of their slots.
fn node_with(uuids: [&str; 4]) -> Inventory {
    let mut node = mixed_node();
    node.gpus.iter_mut().zip(uuids).for_each(|(gpu, uuid)| gpu.uuid = Some(uuid.into()));
    node
}

/// Returns the names of the GPUs that the records keep from jobs.
fn out_of(host: &Host, mut node: Inventory) -> Vec<String> {
    host.engine.mark_drains(&mut node);
    host.engine.mark_recorded_damage(&mut node);
    node.gpus.into_iter().filter(|gpu| !gpu.is_offered()).map(|gpu| gpu.name).collect()
}

#[test]
fn a_drain_and_damage_follow_the_card_until_one_resume_ends_both() {
    let (host, mut node) = (Host::new(V2), node_with(["a", "b", "c", "d"]));
    host.engine.drain(&[&node.gpus[1]], &drain("fan")).unwrap();
    assert_eq!(out_of(&host, node_with(["a", "new", "c", "b"])), ["gpu3"]);
    (node.gpus[1].unhealthy, node.gpus[1].outlook) = (Some("errors".into()), Outlook::Damaged);
    host.engine.record_damage(&node).unwrap();
    assert_eq!(host.engine.cards_on_record().len(), 2);
    assert_eq!(host.engine.resume(|card| card.is(&node.gpus[1])).unwrap().len(), 2);
    assert_eq!(out_of(&host, node_with(["a", "b", "c", "d"])), [""; 0]);
}

#[test]
fn a_second_drain_is_an_event_only_with_another_reason() {
    let host = Host::new(V2);
    for reason in ["fan", "fan", "ticket 7"] {
        host.engine.drain(&[&host.node.gpus[0]], &drain(reason)).unwrap();
    }
    assert_eq!(host.engine.events().unwrap().len(), 2);
    assert_eq!(
        Vec::from_iter(host.engine.drained_gpus().into_iter().map(|record| record.drain)),
        [drain("ticket 7")]
    );
}

const RECORDS: [&str; 2] = ["lasting/drained.json", "lasting/damaged.json"];

#[test]
fn a_record_that_cannot_be_read_offers_no_gpu_until_it_is_deleted() {
    let host = Host::new(V2);
    host.engine.drain(&[&host.node.gpus[0]], &drain("fan")).unwrap();
    let count_out = || out_of(&host, node_with(["a", "b", "c", "d"])).len();
    for path in RECORDS.map(|file| host.path(file)) {
        std::fs::write(&path, "{").unwrap();
        assert_eq!(count_out(), 4);
        std::fs::remove_file(&path).unwrap();
        // A folder in the file's place makes the read itself fail, as a bad disk would.
        std::fs::create_dir(&path).unwrap();
        assert_eq!(count_out(), 4);
        std::fs::remove_dir(&path).unwrap();
        assert_eq!(count_out(), 0);
    }
}

#[test]
fn no_drain_damage_or_resume_replaces_a_record_that_cannot_be_read() {
    let (host, mut node) = (Host::new(V2), node_with(["a", "b", "c", "d"]));
    host.engine.drain(&[&node.gpus[0]], &drain("fan")).unwrap();
    (node.gpus[1].unhealthy, node.gpus[1].outlook) = (Some("errors".into()), Outlook::Damaged);
    for content in [&b""[..], b"{", b"\xff", br#"{"format":2,"content":[]}"#] {
        for file in RECORDS {
            std::fs::write(host.path(file), content).unwrap();
        }
        for outcome in [host.engine.drain(&[&node.gpus[2]], &drain("fan")), host.engine.record_damage(&node)]
        {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains("restore that file, or delete it"), "{message}");
        }
        assert_eq!(host.engine.resume(|_| true).unwrap(), []);
        assert_eq!(RECORDS.map(|file| std::fs::read(host.path(file)).unwrap()), [content; 2]);
        assert_eq!(out_of(&host, node_with(["a", "b", "c", "d"])).len(), 4);
    }
    assert_eq!(host.engine.events().unwrap().len(), 1);
}

#[test]
fn drains_at_the_same_time_lose_none() {
    let host = Host::new(V2);
    let engine = &host.engine;
    std::thread::scope(|scope| {
        for gpu in &host.node.gpus {
            scope.spawn(move || engine.drain(&[gpu], &drain("fan")).unwrap());
        }
    });
    assert_eq!(engine.drained_gpus().len(), 4);
}

#[test]
fn a_drained_gpu_refuses_a_new_job_and_lets_its_own_start_tasks() {
    let mut host = Host::new(V2);
    host.start(&job(1), "gpu3p0").unwrap();
    host.engine.drain(&[&host.node.gpus[3]], &drain("fan")).unwrap();
    host.engine.mark_drains(&mut host.node);
    let refusal = host.start(&job(2), "gpu3p1").unwrap_err();
    assert_eq!(refusal.blame, Blame::Gpu(GpuProblem::Drained));
    assert_eq!(refusal.to_string(), "gpu3 is drained by ana at 2027-01-04T16:50:00Z: fan");
    host.start(&job(1), "gpu3p0").unwrap();
    host.start(&job(2), "gpu0").unwrap();
}

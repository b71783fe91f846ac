//! Turns what the regular checks find into events, so that a problem is recorded when it begins and when it ends.

use std::time::Duration;

use kernel::lock::FileLock;
use kernel::stored::Format;
use model::inventory::{Gpu, Inventory, Outlook};
use serde::{Deserialize, Serialize};

use super::EventKind;
use crate::Engine;
use crate::discover::xid;

const FORMAT: Format<Vec<Problem>> = Format::lasting(1);
/// How long to wait for another check that is recording its findings.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// A fault or a warning that a check has found.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Problem {
    /// The GPU's address, or `None` for the whole node.
    place: Option<String>,
    kind: EventKind,
    text: String,
    /// Whether it lasts until a person resumes the GPU, which is an event of its own.
    waits_for_a_person: bool,
}

impl Engine {
    /// Records an event for each fault and warning of `found` that the last call has not seen, and for each passing
    /// fault that has gone. What has been seen is stored, so that neither a reboot nor a second check repeats an event.
    /// `last_look` is the time since the boot at which the node was last looked at.
    pub fn record_changes(&self, found: &Inventory, last_look: Option<Duration>) {
        let path = self.folders.lasting.join("problems.json");
        let (now, load_known) =
            (problems_of(found), || FORMAT.load(&path).ok().flatten().unwrap_or_default());
        if load_known() == now {
            return;
        }
        let _lock = self.lock_events();
        let known = load_known();
        let gpu_of =
            |problem: &Problem| found.gpus.iter().find(|gpu| Some(gpu.pci.to_string()) == problem.place);
        for problem in now.iter().filter(|problem| !known.contains(problem)) {
            let gpu = gpu_of(problem);
            self.record_event_since(last_look, problem.kind, gpu, &with_temperature(&problem.text, gpu));
        }
        for problem in
            known.iter().filter(|known| known.kind == EventKind::Fault && !known.waits_for_a_person)
        {
            let has_passed = match gpu_of(problem) {
                Some(gpu) => gpu.fault.is_none() && gpu.unhealthy.is_none(),
                None => problem.place.is_none() && found.faults.is_empty(),
            };
            if has_passed {
                let text = format!("this fault has passed: {}", problem.text);
                self.record_event(EventKind::Return, gpu_of(problem), &text);
            }
        }
        FORMAT.save(&path, &now).unwrap_or_else(|error| log::error!("{error}"));
    }

    /// Records an event for each kind of error that `found` has from the kernel's log, unless another check has done so
    /// meanwhile, and notes that later discoveries need not read them again.
    pub fn record_logged_errors(&self, found: &Inventory) {
        let Some(last_record) = found.logged_errors.iter().map(|error| error.last_record).max() else {
            return;
        };
        let _lock = self.lock_events();
        xid::POSITION_FORMAT.update(&self.folders.run.join(xid::POSITION_FILE), |position| {
            for error in found.logged_errors.iter().filter(|error| error.last_record >= *position) {
                let kind = if error.is_fault { EventKind::Fault } else { EventKind::Warning };
                let times = if error.count > 1 { format!(", {} times", error.count) } else { String::new() };
                let text = format!("{}{times}: {}", error.summary, error.details);
                let gpu = found.gpus.iter().find(|gpu| gpu.pci == error.gpu);
                self.record_event_since(
                    Some(Duration::from_secs(error.seconds_since_boot)),
                    kind,
                    gpu,
                    &text,
                );
            }
            *position = last_record.saturating_add(1).max(*position);
        });
    }

    /// Keeps other checks from recording the same events. It gives up after a short wait, since an event is better
    /// recorded twice than never.
    fn lock_events(&self) -> Option<FileLock> {
        FileLock::exclusive(&self.folders.run.join("events.lock"), self.time_for(LOCK_TIMEOUT)).ok()
    }
}

/// Lists the faults and warnings of `found`. Damage that is only on record is left out, since it is nothing new, and so
/// is an error from the kernel's log, which gets an event with its details.
fn problems_of(found: &Inventory) -> Vec<Problem> {
    let of_node = |text: &String| Problem {
        place: None,
        kind: EventKind::Fault,
        text: text.clone(),
        waits_for_a_person: false,
    };
    let mut problems: Vec<_> = found.faults.iter().map(of_node).collect();
    for gpu in &found.gpus {
        let of_gpu = |kind, text: &str| Problem {
            place: Some(gpu.pci.to_string()),
            kind,
            text: text.to_owned(),
            waits_for_a_person: kind == EventKind::Fault && gpu.outlook == Outlook::Damaged,
        };
        let is_logged = |text: &str| {
            found.logged_errors.iter().any(|error| error.gpu == gpu.pci && error.summary == text)
        };
        let fault = gpu.problem().filter(|text| !gpu.awaits_resume && !is_logged(text));
        problems.extend(fault.map(|text| of_gpu(EventKind::Fault, text)));
        problems.extend(gpu.warnings.iter().map(|text| of_gpu(EventKind::Warning, text)));
    }
    problems
}

/// Adds the temperature of `gpu` to `text`, if it is known. A problem's own text leaves it out, in order to stay the
/// same from one check to the next.
fn with_temperature(text: &str, gpu: Option<&Gpu>) -> String {
    match gpu.and_then(|gpu| gpu.temperature_c) {
        Some(celsius) => format!("{text} [at {celsius:.0} C]"),
        None => text.to_owned(),
    }
}

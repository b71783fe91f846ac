//! The fake kernel's answer to each call of the engine. The [`Kernel`] trait says what each one does.

use std::time::Duration;

use gpufence_engine::discover::GpuChange;
use gpufence_engine::system::{Clock, Kernel};
use kernel::fence::proof::{self, Observation};
use kernel::fence::{Cgroup, FenceError, denial};
use kernel::process::{Pinned, Process, ProcessId};
use model::grant::{Grant, Rules};
use model::inventory::UnitRef;
use model::inventory::layout::Layout;
use rustix::io::Errno;

use super::{Call, FakeKernel, Fault, Machine, ROOT, USER};

/// The id of the process that calls the engine. The host starts it first, right after process 1.
const CALLER: u32 = 2;

impl Kernel for FakeKernel {
    fn cgroup_of(&self, pid: u32) -> Result<Cgroup, FenceError> {
        self.call(|machine| {
            machine.attempt(Call::CgroupOf, &machine.top())?;
            let gone = || FenceError::Kernel {
                action: "read",
                path: format!("/proc/{pid}/cgroup").into(),
                cause: Errno::NOENT.into(),
            };
            machine.processes.get(&pid).map(|live| live.cgroup.clone()).ok_or_else(gone)
        })
    }

    fn inode(&self, cgroup: &Cgroup) -> Option<u64> {
        self.call(|machine| machine.cgroups.get(&cgroup.path).map(|found| found.inode))
    }

    fn children(&self, cgroup: &Cgroup) -> Vec<Cgroup> {
        let is_child = |other: &Cgroup| other.path.parent() == Some(&cgroup.path);
        self.call(|machine| machine.all_cgroups().into_iter().filter(is_child).collect())
    }

    fn is_owned_by_root(&self, cgroup: &Cgroup) -> bool {
        self.call(|machine| machine.cgroups.get(&cgroup.path).is_some_and(|found| found.owner == ROOT))
    }

    fn is_populated(&self, cgroup: &Cgroup) -> bool {
        self.call(|machine| !machine.processes_below(cgroup).is_empty())
    }

    fn create(&self, cgroup: &Cgroup) -> Result<(), FenceError> {
        self.call(|machine| {
            machine.remove_cgroup(cgroup);
            machine.attempt(Call::Create, &cgroup.parent().unwrap())?;
            machine.make_cgroup(cgroup, ROOT);
            Ok(())
        })
    }

    fn remove(&self, cgroup: &Cgroup, timeout: Duration) -> bool {
        self.call(|machine| {
            machine.timeouts.push((Call::Remove, timeout));
            machine.remove_cgroup(cgroup)
        })
    }

    fn apply_fence(&self, cgroup: &Cgroup, rules: &Rules) -> Result<(), FenceError> {
        self.call(|machine| {
            machine.attempt(Call::ApplyFence, cgroup)?;
            match machine.fault {
                Some(Fault::Occupied) => return Err(FenceError::Occupied(cgroup.path.clone())),
                Some(Fault::SilentFence) => {}
                _ => machine.restrict(cgroup, rules.clone()),
            }
            Ok(())
        })
    }

    fn probe(&self, cgroup: &Cgroup, grant: &Grant) -> Result<Vec<Observation>, FenceError> {
        self.call(|machine| machine.observe(cgroup, ROOT, grant))
    }

    fn impose_denial(
        &self,
        daemon: &Process,
        nothing: &Grant,
        timeout: Duration,
    ) -> Result<Cgroup, FenceError> {
        self.call(|machine| {
            machine.timeouts.push((Call::Deny, timeout));
            if !machine.is_alive(daemon) {
                return Err(FenceError::Ended(daemon.pid));
            }
            let home = denial::outside(machine.cgroup_of(daemon));
            machine.attempt(Call::Deny, &home)?;
            let denied = home.child(&format!("{}00000000", denial::PREFIX));
            machine.make_cgroup(&denied, ROOT);
            if machine.fault != Some(Fault::SilentFence) {
                machine.cgroups.get_mut(&denied.path).unwrap().denial = Some(nothing.rules());
            }
            require_closed(machine, &denied, nothing)?;
            machine.place(daemon, &denied);
            Ok(denied)
        })
    }

    fn deny_tree(&self, tree: &Cgroup, nothing: &Grant, timeout: Duration) -> Result<(), FenceError> {
        self.call(|machine| {
            machine.timeouts.push((Call::Deny, timeout));
            machine.make_cgroup(tree, ROOT);
            machine.attempt(Call::Deny, tree)?;
            match machine.fault {
                Some(Fault::Occupied) => return Err(FenceError::Occupied(tree.path.clone())),
                Some(Fault::SilentFence) => {}
                _ => machine.cgroups.get_mut(&tree.path).unwrap().overridable_denial = Some(nothing.rules()),
            }
            require_closed(machine, tree, nothing)
        })
    }

    fn allow_tree(&self, tree: &Cgroup, _: Duration) -> Result<(), FenceError> {
        self.call(|machine| {
            if let Some(tree) = machine.cgroups.get_mut(&tree.path) {
                tree.overridable_denial = None;
            }
            Ok(())
        })
    }

    fn move_process(&self, pinned: &Pinned, cgroup: &Cgroup) -> Result<(), FenceError> {
        self.call(|machine| move_in(machine, &pinned.process, cgroup))
    }

    fn move_all(&self, processes: &[Process], cgroup: &Cgroup) -> Result<(), FenceError> {
        self.call(|machine| {
            processes.iter().try_for_each(|process| match move_in(machine, process, cgroup) {
                Err(FenceError::Ended(_)) => Ok(()),
                moved => moved,
            })
        })
    }

    fn move_self(&self, cgroup: &Cgroup) -> Result<(), FenceError> {
        self.call(|machine| {
            let caller = machine.processes[&CALLER].process.clone();
            move_in(machine, &caller, cgroup)
        })
    }

    fn kill(&self, processes: &[Process]) {
        self.call(|machine| processes.iter().for_each(|process| machine.kill(process)));
    }

    fn kill_all_in(&self, cgroup: &Cgroup, timeout: Duration) {
        self.call(|machine| {
            machine.timeouts.push((Call::KillAll, timeout));
            machine.processes_below(cgroup).iter().for_each(|process| machine.kill(process));
            if !machine.processes_below(cgroup).is_empty() {
                self.clock.sleep(timeout);
            }
        });
    }

    fn process(&self, pid: u32) -> Option<Process> {
        self.call(|machine| machine.processes.get(&pid).map(|live| live.process.clone()))
    }

    fn identify(&self, process: &Process) -> ProcessId {
        self.call(|_| ProcessId { pid: process.pid, started: process.started, serial: None })
    }

    fn find(&self, id: ProcessId) -> Option<Process> {
        self.process(id.pid).filter(|process| process.started == id.started)
    }

    fn families(&self, leaders: &[Process]) -> Vec<Process> {
        let is_led = |process: &Process| {
            leaders.iter().any(|leader| [process.pid, process.session].contains(&leader.pid))
        };
        self.call(|machine| machine.with_descendants(is_led))
    }

    fn descendants(&self, process: &Process) -> Vec<Process> {
        self.call(|machine| machine.with_descendants(|child| child.parent == process.pid))
    }

    fn user_processes_in(&self, cgroup: &Cgroup) -> Vec<Process> {
        self.call(|machine| {
            let members =
                machine.processes.values().filter(|live| live.cgroup == *cgroup && live.owner != ROOT);
            members.map(|live| live.process.clone()).collect()
        })
    }

    fn have_same_owner(&self, first: &Process, second: &Process) -> bool {
        self.call(|machine| {
            let owner = |process: &Process| machine.processes.get(&process.pid).map(|live| live.owner);
            owner(first) == owner(second)
        })
    }

    fn recheck(&self, _: &Layout, units: &[UnitRef], timeout: Duration) -> Result<(), GpuChange> {
        let is_asked_for = |gpu| units.iter().any(|held| held.gpu.name == gpu);
        self.call(|machine| {
            machine.timeouts.push((Call::Recheck, timeout));
            match machine.fault {
                Some(Fault::Lost(gpu)) if is_asked_for(gpu) => Err(GpuChange::Lost(gpu.to_owned())),
                Some(Fault::Repartitioned(gpu)) if is_asked_for(gpu) => Err(repartition_of(gpu)),
                _ => Ok(()),
            }
        })
    }
}

/// Moves a process into `cgroup`, and fails if the process has ended or the cgroup is gone.
fn move_in(machine: &mut Machine, process: &Process, cgroup: &Cgroup) -> Result<(), FenceError> {
    if !machine.is_alive(process) {
        return Err(FenceError::Ended(process.pid));
    }
    machine.attempt(Call::Move, cgroup)?;
    machine.place(process, cgroup);
    Ok(())
}

/// Proves that a user's process in `cgroup` opens no GPU file.
fn require_closed(machine: &mut Machine, cgroup: &Cgroup, nothing: &Grant) -> Result<(), FenceError> {
    Ok(proof::require_no_breach(nothing, &machine.observe(cgroup, USER, nothing)?)?)
}

/// Describes a change of a GPU's partition mode. It is made from its stored form, since a field is private.
fn repartition_of(gpu: &str) -> GpuChange {
    let change = serde_json::json!({"indicator": {"text": gpu}, "before": "DPX", "now": "CPX"});
    GpuChange::Layout(serde_json::from_value(change).unwrap())
}

//! The entry points of gres/gpu. Each passes the call on to the stock plugin.
//!
//! Slurm is the only caller, and every unsafe block rests on its arguments being what the stock
//! plugin's entry point of the same name takes.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use super::abi::{self, Bits, Buffer, Environment, List, LoadContext, LoadContext2205};
use super::host::{self, Stock};
use super::plan::{self, NOT_LOADED, Plan};
use super::slurm_data::{Devices, PrologEnvironment, RecordList};
use super::step::{self, Duty};
use super::{early, node};
use crate::ffi::guarded;
use crate::os::stored;
use crate::os::tree::Tree;

fn with_stock<T: Copy>(on_failure: T, body: impl FnOnce(&Stock) -> T) -> T {
    guarded(on_failure, || host::stock().map_or(on_failure, body))
}

/// Always succeeds, since slurmd would not start otherwise.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_node_config_load(records: List, context: *mut c_void) -> c_int {
    guarded((), || {
        let stock_load = || {
            // SAFETY: the arguments are Slurm's own.
            with_stock((), |stock| unsafe { _ = (stock.plugin.gres_p_node_config_load)(records, context) });
        };
        let slurm = match host::internals() {
            Ok(slurm) => slurm,
            Err(reason) => {
                node::stand_back(reason);
                return stock_load();
            }
        };
        // SAFETY: the context has the layout of this release.
        let (cpu_count, in_slurmd) = unsafe {
            if host::release().is_22_05() {
                let context = &*context.cast::<LoadContext2205>();
                (context.cpu_count, context.in_slurmd)
            } else {
                let context = &*context.cast::<LoadContext>();
                (context.cpu_count, context.in_slurmd)
            }
        };
        // The controller also calls this, for cloud nodes, whose hardware is not ours to see.
        if !in_slurmd {
            return stock_load();
        }
        // SAFETY: this is the list of records, and slurmd keeps it.
        let list = unsafe { RecordList::new(slurm, records, cpu_count) };
        let plan = guarded(None, || host::stock().map(|_| node::load(slurm, &list, stock_load)));
        if plan.is_none() {
            node::withdraw(&list);
        }
        Plan::set_current(
            plan.ok_or_else(|| "slurmd could not find this node's GPUs; its log says why".into()),
        );
    });
    abi::SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_send_stepd(buffer: Buffer) {
    // SAFETY: the buffer is being filled.
    with_stock((), |stock| unsafe {
        (stock.plugin.gres_p_send_stepd)(buffer);
        if let Ok(slurm) = host::internals() {
            slurm
                .pack(buffer, &stored::encode(plan::FORMAT, &Plan::current().as_deref()).unwrap_or_default());
        }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_recv_stepd(buffer: Buffer) {
    // SAFETY: the buffer is being read.
    with_stock((), |stock| unsafe {
        (stock.plugin.gres_p_recv_stepd)(buffer);
        Plan::set_current(host::internals().and_then(|slurm| {
            let packed = slurm.unpack_if(buffer, stored::is_encoded).ok_or(NOT_LOADED)?;
            let sent: Result<Result<Plan, String>, _> = stored::decode(plan::FORMAT, packed);
            let mut plan = sent.map_err(|error| format!("{error}; restart slurmd"))??;
            plan.inventory.guard_against_changes(&Tree::live());
            Ok(plan)
        }));
    });
}

/// Slurm marks the allocated entries of this list just before it restricts a job, step or task.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_get_devices() -> List {
    with_stock(null_mut(), |stock| {
        if step::note_device_cgroup() {
            early::fence_before_files_are_opened();
        }
        // SAFETY: it takes no arguments.
        unsafe { (stock.plugin.gres_p_get_devices)() }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_job_set_env(environment: Environment, allocated: Bits, count: u64, flags: c_int) {
    // SAFETY: the arguments are Slurm's own.
    with_stock((), |stock| unsafe {
        note_allocation(allocated, count);
        (stock.plugin.gres_p_job_set_env)(environment, allocated, count, flags);
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_step_set_env(
    environment: Environment,
    allocated: Bits,
    count: u64,
    flags: c_int,
) {
    // SAFETY: the arguments are Slurm's own.
    with_stock((), |stock| unsafe {
        note_allocation(allocated, count);
        (stock.plugin.gres_p_step_set_env)(environment, allocated, count, flags);
    });
}

/// # Safety
/// `allocated` must be null or a bit string.
unsafe fn note_allocation(allocated: Bits, count: u64) {
    // SAFETY: as the caller promised.
    let indices = host::internals().map(|slurm| unsafe { slurm.set_bits(allocated) }).unwrap_or_default();
    step::note_allocation(&indices, count);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_task_set_env(
    environment: Environment,
    allocated: Bits,
    count: u64,
    usable: Bits,
    flags: c_int,
) {
    // SAFETY: the arguments are Slurm's own, and both bit strings are null or valid.
    with_stock((), |stock| unsafe {
        if let Ok(slurm) = host::internals() {
            step::note_binding(binding(&slurm.set_bits(allocated), &slurm.set_bits(usable)));
        }
        (stock.plugin.gres_p_task_set_env)(environment, allocated, count, usable, flags);
    });
}

/// For each of the step's units, whether the task is bound to it. Empty if it is bound to all, since
/// Slurm then numbers the two sets differently.
fn binding(allocated: &[i64], usable: &[i64]) -> Vec<bool> {
    if usable.len() < allocated.len() {
        allocated.iter().map(|bit| usable.contains(bit)).collect()
    } else {
        Vec::new()
    }
}

/// For `--gpu-freq`. Slurm sets the clocks of the first GPUs that its library can open, and afterwards
/// resets those whose bits are set. Both are the step's once it is fenced and the bits count from 0.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_step_hardware_init(mut usable: Bits, frequency: *mut c_char) {
    with_stock((), |stock| {
        if let (Ok(Duty::Enforce(plan)), Ok(slurm)) = (step::duty(), host::internals()) {
            // SAFETY: it is Slurm's own bit string.
            let count = unsafe { slurm.set_bits(usable) }.len() as u32;
            // The guard will refuse a step that cannot be fenced.
            if count == 0 || early::fence_step(&plan).is_err() {
                return;
            }
            host::restart_rocm_smi();
            // It is not freed, since the function for that differs between releases.
            usable = slurm.bits(count, &format!("0-{}", count - 1));
        }
        // SAFETY: the arguments are Slurm's own, or a bit string like its own.
        unsafe { (stock.plugin.gres_p_step_hardware_init)(usable, frequency) }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_step_hardware_fini() {
    // SAFETY: it takes no arguments.
    with_stock((), |stock| unsafe { (stock.plugin.gres_p_step_hardware_fini)() });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_prep_build_env(job: *mut c_void) -> *mut c_void {
    // SAFETY: the argument is Slurm's own.
    with_stock(null_mut(), |stock| unsafe { (stock.build_prolog_state)(job) })
}

/// The stock plugin gives every vendor the same list, which is wrong on a node with two.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_prep_set_env(environment: Environment, state: *mut c_void, node_index: c_int) {
    with_stock(None, |stock| {
        // SAFETY: the arguments are Slurm's own. The environment holds only what gres plugins set.
        let environment = unsafe {
            (stock.set_prolog_variables)(environment, state, node_index);
            PrologEnvironment::new(host::internals().ok()?, environment)
        };
        let plan = Plan::current().ok().filter(|plan| !plan.is_audit)?;
        let indices = environment.get(c"SLURM_JOB_GPUS")?;
        let variables = plan.node_wide_variables(&indices, &Devices::current().numbering)?;
        variables.iter().for_each(|variable| environment.apply(variable));
        Some(())
    });
}

/// 22.05's name.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_epilog_build_env(job: *mut c_void) -> *mut c_void {
    // SAFETY: only the name differs.
    unsafe { gres_p_prep_build_env(job) }
}

/// 22.05's name.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_epilog_set_env(environment: Environment, state: *mut c_void, node_index: c_int) {
    // SAFETY: only the name differs.
    unsafe { gres_p_prep_set_env(environment, state, node_index) }
}

/// Required up to 24.05. GPUs have no further data to give, as in the stock plugin.
#[unsafe(no_mangle)]
extern "C" fn gres_p_get_job_info(_: *mut c_void, _: u32, _: c_int, _: *mut c_void) -> c_int {
    libc::EINVAL
}

#[unsafe(no_mangle)]
extern "C" fn gres_p_get_step_info(_: *mut c_void, _: u32, _: c_int, _: *mut c_void) -> c_int {
    libc::EINVAL
}

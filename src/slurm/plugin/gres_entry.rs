//! The entry points that Slurm calls in a gres/gpu plugin. Each passes the call on to the stock plugin.
//!
//! Slurm is the only caller. Every unsafe block relies on Slurm giving us the arguments that it would
//! give to the stock plugin's entry point of the same name.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use engine::discover::layout;
use kernel::stored::{self, DecodeError};

use super::abi::{self, Bits, Buffer, Environment, JobState, LoadContext, PrologState, SlurmList, StepState};
use super::host::{self, HostError, Stock};
use super::plan::{self, NOT_LOADED, NoPlan, Plan};
use super::slurm_data::{Devices, PrologEnvironment, RecordList};
use super::step::{self, Duty};
use super::{early, node};
use crate::ffi::guarded;

abi::assert_declared_types! {
    gres_p_node_config_load, gres_p_send_stepd, gres_p_recv_stepd, gres_p_get_devices,
    gres_p_job_set_env, gres_p_step_set_env, gres_p_task_set_env,
    gres_p_step_hardware_init, gres_p_step_hardware_fini,
    gres_p_prep_build_env, gres_p_prep_set_env, gres_p_epilog_build_env, gres_p_epilog_set_env,
    gres_p_get_job_info, gres_p_get_step_info,
}

/// Why slurmstepd has received no plan from slurmd.
#[derive(Debug, thiserror::Error)]
enum ReceiveError {
    #[error(transparent)]
    Host(#[from] &'static HostError),
    #[error("{NOT_LOADED}")]
    NothingSent,
    #[error("slurmstepd cannot read what slurmd has sent about the GPUs: {0}; restart slurmd")]
    Unreadable(#[from] DecodeError),
    #[error(transparent)]
    SlurmdHasNone(#[from] NoPlan),
}

/// Runs `body` with the stock plugin. It returns `on_failure` if that cannot be loaded, or if `body` panics.
fn with_stock<T: Copy>(on_failure: T, body: impl FnOnce(&Stock) -> T) -> T {
    guarded(on_failure, || host::stock().map_or(on_failure, body))
}

/// Replaces the GPU records that slurmd has read with one for each unit, and keeps the plan for the node's steps.
/// Outside slurmd, in audit mode or on an unknown series, the records are left to the stock plugin. If that is missing
/// or the work panics, they are removed. It always reports success, or slurmd would not start.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_node_config_load(records: SlurmList, context: LoadContext) -> c_int {
    guarded((), || {
        let stock_load = || {
            // SAFETY: the arguments are Slurm's own.
            with_stock((), |stock| unsafe { _ = (stock.plugin.gres_p_node_config_load)(records, context) });
        };
        let slurm = match host::internals() {
            Ok(slurm) => slurm,
            Err(error) => {
                node::record_unsupported_slurm(error);
                return stock_load();
            }
        };
        // SAFETY: we know this series, so the context has the layout that our header gives for it.
        let (cpu_count, in_slurmd) = unsafe {
            if host::release().is_22_05() {
                let context = &*context.cast::<abi::LoadContextStart2205>();
                (context.cpu_count, context.in_slurmd)
            } else {
                let context = &*context.cast::<abi::LoadContextStartFrom2302>();
                (context.cpu_count, context.in_slurmd)
            }
        };
        // The controller also calls this function, for cloud nodes, whose hardware we cannot see from there.
        if !in_slurmd {
            return stock_load();
        }
        // SAFETY: this is the list of records, and slurmd keeps it for longer than this call.
        let list = unsafe { RecordList::new(slurm, records, cpu_count) };
        let plan = guarded(None, || host::stock().map(|_| node::load(slurm, &list, stock_load)));
        if plan.is_none() {
            node::withdraw(&list);
        }
        Plan::set_current(
            plan.ok_or_else(|| NoPlan("slurmd could not find this node's GPUs; its log says why".to_owned())),
        );
    });
    abi::SUCCESS
}

/// Adds the stock plugin's data, and then the plan or the reason why there is none, to what slurmd sends to a new
/// slurmstepd. Nothing of ours is added if Slurm's internal functions cannot be used.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_send_stepd(buffer: Buffer) {
    // SAFETY: slurmd is filling this buffer.
    with_stock((), |stock| unsafe {
        (stock.plugin.gres_p_send_stepd)(buffer);
        if let Ok(slurm) = host::internals() {
            let encoded = plan::FORMAT.encode(&Plan::current()).unwrap_or_default();
            slurm.pack(buffer, &encoded);
        }
    });
}

/// Lets the stock plugin read its data, and keeps what [`gres_p_send_stepd`] has added as this slurmstepd's plan. If no
/// plan can be read, the reason is kept in its place.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_recv_stepd(buffer: Buffer) {
    // SAFETY: slurmstepd is reading this buffer.
    with_stock((), |stock| unsafe {
        (stock.plugin.gres_p_recv_stepd)(buffer);
        Plan::set_current(receive_plan(buffer).map_err(|error| NoPlan(error.to_string())));
    });
}

/// Takes slurmd's plan from the buffer, and updates the device majors that it guards, in case a driver has been
/// reloaded since slurmd made the plan. It fails if the series is unknown, slurmd has sent nothing or has no plan, or
/// the plan cannot be decoded.
///
/// # Safety
/// `buffer` must be a buffer that is being read.
unsafe fn receive_plan(buffer: Buffer) -> Result<Plan, ReceiveError> {
    let slurm = host::internals()?;
    // SAFETY: the caller promises such a buffer, and the bytes are decoded before this function returns.
    let packed = unsafe { slurm.unpack_if(buffer, stored::is_encoded) }.ok_or(ReceiveError::NothingSent)?;
    let mut plan = Arc::unwrap_or_clone(plan::FORMAT.decode(packed)??);
    layout::guard_against_changes(&mut plan.inventory);
    Ok(plan)
}

/// Returns the stock plugin's list of device files, or null without that plugin. Slurm asks for it just before it
/// restricts a job, step or task. So the first call also notes that there is a device cgroup, and fences slurmstepd
/// before it opens any file for the job.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_get_devices() -> SlurmList {
    with_stock(null_mut(), |stock| {
        let is_first_call = !std::mem::replace(&mut step::facts().has_device_cgroup, true);
        if is_first_call {
            early::fence_before_files_are_opened();
        }
        // SAFETY: the function takes no arguments.
        unsafe { (stock.plugin.gres_p_get_devices)() }
    })
}

/// Notes which GPUs the job has on this node, and lets the stock plugin set the job's variables.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_job_set_env(
    environment: Environment,
    allocated: Bits,
    count: u64,
    flags: c_uint,
) {
    // SAFETY: the arguments are Slurm's own, and the bit string is null or valid.
    with_stock((), |stock| unsafe {
        note_allocation(allocated, count);
        (stock.plugin.gres_p_job_set_env)(environment, allocated, count, flags);
    });
}

/// Notes which GPUs the step has on this node, and lets the stock plugin set the step's variables.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_step_set_env(
    environment: Environment,
    allocated: Bits,
    count: u64,
    flags: c_uint,
) {
    // SAFETY: the arguments are Slurm's own, and the bit string is null or valid.
    with_stock((), |stock| unsafe {
        note_allocation(allocated, count);
        (stock.plugin.gres_p_step_set_env)(environment, allocated, count, flags);
    });
}

/// Passes the indices of the bits that are set in `allocated`, and `count`, to [`step::note_allocation`], which adds
/// the indices to the earlier ones and replaces the count. Without Slurm's internal functions no index is passed.
///
/// # Safety
/// `allocated` must be null or one of Slurm's bit strings.
unsafe fn note_allocation(allocated: Bits, count: u64) {
    // SAFETY: the caller promises null or a bit string.
    let indices = host::internals().map(|slurm| unsafe { slurm.indices_in(allocated) }).unwrap_or_default();
    step::note_allocation(&indices, count);
}

/// Notes which of the step's GPUs a task is bound to, and lets the stock plugin set the task's variables.
/// Slurm calls it only if the step binds GPUs, as with `--gpu-bind` or `--gpus-per-task`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_task_set_env(
    environment: Environment,
    allocated: Bits,
    count: u64,
    usable: Bits,
    flags: c_uint,
) {
    // SAFETY: the arguments are Slurm's own, and both bit strings are null or valid.
    with_stock((), |stock| unsafe {
        if let Ok(slurm) = host::internals() {
            step::facts().binding = task_binding(&slurm.indices_in(allocated), &slurm.indices_in(usable));
        }
        (stock.plugin.gres_p_task_set_env)(environment, allocated, count, usable, flags);
    });
}

/// Returns, for each of the step's `allocated` units, whether it is among the task's `usable` ones. The result is empty
/// if `usable` is at least as long as `allocated`: the task is then bound to all of them, and Slurm numbers the two
/// sets differently.
fn task_binding(allocated: &[i64], usable: &[i64]) -> Vec<bool> {
    if usable.len() < allocated.len() {
        allocated.iter().map(|bit| usable.contains(bit)).collect()
    } else {
        Vec::new()
    }
}

/// Lets the stock plugin set the clocks for `--gpu-freq`. When gpufence enforces, it first fences the step, restarts
/// ROCm SMI and renumbers `usable` from 0, and sets no clocks if the step has no GPU or cannot be fenced. Slurm sets
/// the clocks of the first GPUs that open, and afterwards resets those whose bits are set in `usable`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_step_hardware_init(mut usable: Bits, frequency: *mut c_char) {
    with_stock((), |stock| {
        if let (Ok(Duty::Enforce(plan)), Ok(slurm)) = (step::duty(), host::internals()) {
            // SAFETY: the bit string is Slurm's own.
            let count = unsafe { slurm.indices_in(usable) }.len() as u32;
            // No clocks are set for a step that cannot be fenced. The guard will refuse it.
            if count == 0 || early::fence_step(&plan).is_err() {
                return;
            }
            host::restart_rocm_smi();
            // This bit string is never freed, because the function for that differs between releases.
            usable = slurm.allocate_bits(count, &format!("0-{}", count - 1));
        }
        // SAFETY: the arguments are Slurm's own, or a bit string from Slurm's own allocator.
        unsafe { (stock.plugin.gres_p_step_hardware_init)(usable, frequency) }
    });
}

/// Lets the stock plugin reset the clocks that it has set for the step.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_step_hardware_fini() {
    // SAFETY: the function takes no arguments.
    with_stock((), |stock| unsafe { (stock.plugin.gres_p_step_hardware_fini)() });
}

/// Returns the stock plugin's record of a job's GPUs, which Slurm later gives to [`gres_p_prep_set_env`].
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_prep_build_env(job: JobState) -> PrologState {
    // SAFETY: the argument is Slurm's own.
    with_stock(null_mut(), |stock| unsafe { (stock.build_prolog_state)(job) })
}

/// Lets the stock plugin set the GPU variables of a Prolog or Epilog, and then corrects them, except in an audit. The
/// stock plugin gives every vendor the same list, which is wrong on a node with two vendors. Its values stay if there
/// is no plan, or if `SLURM_JOB_GPUS` is unset or names an unknown unit.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_prep_set_env(environment: Environment, state: PrologState, node_index: c_int) {
    with_stock(None, |stock| {
        // SAFETY: the arguments are Slurm's own.
        let environment = unsafe {
            (stock.set_prolog_variables)(environment, state, node_index);
            PrologEnvironment::new(host::internals().ok()?, environment)
        };
        let plan = Plan::current().ok().filter(|plan| !plan.is_audit)?;
        // The job cannot forge this variable: the environment holds only what gres plugins have set.
        let indices = environment.get(c"SLURM_JOB_GPUS")?;
        let variables = plan.node_wide_variables(&indices, &Devices::current().numbering)?;
        variables.iter().for_each(|variable| environment.apply(variable));
        Some(())
    });
}

/// Calls [`gres_p_prep_build_env`], which Slurm 22.05 looks up under this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_epilog_build_env(job: JobState) -> PrologState {
    // SAFETY: the two functions differ only in their names.
    unsafe { gres_p_prep_build_env(job) }
}

/// Calls [`gres_p_prep_set_env`], which Slurm 22.05 looks up under this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn gres_p_epilog_set_env(environment: Environment, state: PrologState, node_index: c_int) {
    // SAFETY: the two functions differ only in their names.
    unsafe { gres_p_prep_set_env(environment, state, node_index) }
}

/// Answers that we have no further data about a job's GPUs, as the stock plugin does. Up to 24.05, Slurm
/// requires this entry point.
#[unsafe(no_mangle)]
extern "C" fn gres_p_get_job_info(_: JobState, _: u32, _: c_uint, _: *mut c_void) -> c_int {
    libc::EINVAL
}

/// Answers that we have no further data about a step's GPUs. Up to 24.05, Slurm requires this entry point too.
#[unsafe(no_mangle)]
extern "C" fn gres_p_get_step_info(_: StepState, _: u32, _: c_uint, _: *mut c_void) -> c_int {
    libc::EINVAL
}

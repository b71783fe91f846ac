//! The entry points of the SPANK guard. Only the first and the last are ever called outside slurmstepd.

use std::ffi::{c_char, c_int};

use super::abi::{self, Spank, SpankFunctions};
use super::guard::{self, Refusal};
use super::host::{self, c_string};
use crate::ffi::guarded;
use crate::grant::Variable;
use crate::inventory::DeviceNumber;

/// The step or task that a hook is called for.
pub struct Context {
    handle: Spank,
    functions: SpankFunctions,
}

impl Context {
    fn new(handle: Spank) -> Option<Self> {
        // SAFETY: these are Slurm's public functions, the same in every release.
        let functions = unsafe { SpankFunctions::find(libc::RTLD_DEFAULT) };
        Some(Self { handle, functions: functions.inspect_err(|error| log::error!("{error}")).ok()? })
    }

    fn item(&self, item: c_int) -> Option<u32> {
        let mut value = 0u32;
        // SAFETY: the handle is valid during the hook, and all items in `abi.rs` have 32 bits.
        (unsafe { (self.functions.spank_get_item)(self.handle, item, &raw mut value) } == abi::SUCCESS)
            .then_some(value)
    }

    fn required_item(&self, item: c_int) -> Result<u32, Refusal> {
        self.item(item).ok_or_else(|| Refusal::Other(format!("Slurm does not give SPANK item {item}")))
    }

    pub fn task_count(&self) -> Result<usize, Refusal> {
        Ok(self.required_item(abi::LOCAL_TASK_COUNT)? as usize)
    }

    pub fn task_index(&self) -> Result<usize, Refusal> {
        Ok(self.required_item(abi::TASK_ID)? as usize)
    }

    pub fn task_pid(&self) -> Result<u32, Refusal> {
        self.required_item(abi::TASK_PID)
    }

    pub fn is_extern_step(&self) -> bool {
        self.item(abi::STEP_ID) == Some(abi::EXTERN_STEP)
    }

    pub fn job_and_step(&self) -> (u32, u32) {
        (self.item(abi::JOB_ID).unwrap_or_default(), self.item(abi::STEP_ID).unwrap_or_default())
    }

    /// As `squeue --steps` shows it.
    pub fn step_name(&self) -> String {
        let (job, step) = self.job_and_step();
        let step = match step {
            abi::BATCH_STEP => "batch".to_owned(),
            abi::EXTERN_STEP => "extern".to_owned(),
            abi::INTERACTIVE_STEP => "interactive".to_owned(),
            number => number.to_string(),
        };
        format!("{job}.{step}")
    }

    pub fn apply(&self, (name, value): &Variable) -> Result<(), Refusal> {
        let c_name = c_string(name);
        // SAFETY: the handle is valid during the hook, and Slurm copies both strings.
        let outcome = unsafe {
            match value {
                Some(value) => {
                    (self.functions.spank_setenv)(self.handle, c_name.as_ptr(), c_string(value).as_ptr(), 1)
                }
                None => (self.functions.spank_unsetenv)(self.handle, c_name.as_ptr()),
            }
        };
        if outcome == abi::SUCCESS { Ok(()) } else { Err(Refusal::Other(format!("cannot set {name}"))) }
    }

    /// Each file that Slurm knows, and whether it is allocated to what Slurm restricted last.
    pub fn devices(&self) -> Vec<(DeviceNumber, bool)> {
        let (Some(stock), Ok(slurm)) = (host::stock(), host::internals()) else { return Vec::new() };
        // SAFETY: the stock plugin answers with its list of devices, or null.
        unsafe { slurm.devices((stock.plugin.gres_p_get_devices)()) }
    }
}

fn hook(handle: Spank, body: impl FnOnce(&Context) -> Result<(), Refusal>) -> c_int {
    guarded(abi::FAILURE, || {
        let Some(context) = Context::new(handle) else { return abi::FAILURE };
        match body(&context) {
            Ok(()) => abi::SUCCESS,
            Err(refusal) => {
                log::error!("step {} is refused: {refusal}", context.step_name());
                abi::FAILURE
            }
        }
    })
}

/// Whether this is a batch step, and its job is back in the queue. For releases before 23.11.
fn requeue_batch_job(handle: Spank) -> bool {
    let batch = Context::new(handle).filter(|context| context.item(abi::STEP_ID) == Some(abi::BATCH_STEP));
    let Some(job) = batch.and_then(|context| context.item(abi::JOB_ID)) else { return false };
    // SAFETY: it is a public function of these releases, and takes two numbers.
    unsafe {
        let requeue = abi::function::<abi::Requeue>(libc::RTLD_DEFAULT, "slurm_requeue");
        requeue.is_ok_and(|requeue| requeue(job, 0) == abi::SUCCESS)
    }
}

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init(_: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    guarded(abi::SUCCESS, || {
        guard::note_loaded();
        abi::SUCCESS
    })
}

/// Slurm has restricted the step, and has forked no task yet.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_user_init(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(handle, guard::prepare_step)
}

/// As root. The task is in its cgroup, and waits to be released. A failure here makes Slurm requeue
/// a batch job and drain the node, which one in the task itself would not.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_task_post_fork(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    let outcome = hook(handle, guard::fence_task);
    if outcome == abi::SUCCESS || host::release().reports_a_refusal_as_failure() {
        return outcome;
    }
    // The job would count as completed. Unless it can be requeued, leave it to the task to refuse.
    if guarded(false, || requeue_batch_job(handle)) { abi::FAILURE } else { abi::SUCCESS }
}

/// In the task, as the user, after every gres plugin has set its variables.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_task_init(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(handle, guard::release_task)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_exit(handle: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(handle, guard::end_step)
}

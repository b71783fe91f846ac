//! Slurm's public interface for SPANK plugins.

use std::ffi::{CStr, c_int};

use super::abi::{self, Spank, SpankFunctions};
use super::host::c_string;
use super::refusal::Refusal;
use crate::grant::Variable;

/// The step or task that a hook is called for.
pub struct Context {
    handle: Spank,
    functions: SpankFunctions,
}

impl Context {
    pub fn new(handle: Spank) -> Option<Self> {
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
        self.item(item).ok_or_else(|| Refusal::Node(format!("Slurm does not give SPANK item {item}")))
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

    /// Whether nothing of the job can have run on this node before this step.
    pub fn is_first_step(&self) -> bool {
        matches!(self.item(abi::STEP_ID), Some(abi::EXTERN_STEP | abi::BATCH_STEP))
    }

    /// Whether the job has had a step before this one, here or on another node.
    pub fn is_later_step(&self) -> bool {
        self.item(abi::STEP_ID).is_some_and(|step| (1..abi::INTERACTIVE_STEP).contains(&step))
    }

    /// How often the job has been requeued.
    pub fn restart_count(&self) -> u32 {
        self.item(abi::RESTART_COUNT).unwrap_or_default()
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
        if outcome == abi::SUCCESS { Ok(()) } else { Err(Refusal::Job(format!("cannot set {name}"))) }
    }

    /// Of the task.
    pub fn variable(&self, name: &str) -> Option<String> {
        let mut value = vec![0u8; 1 << 16];
        // SAFETY: the handle is valid during the hook, and the buffer has the length given.
        let outcome = unsafe {
            (self.functions.spank_getenv)(
                self.handle,
                c_string(name).as_ptr(),
                value.as_mut_ptr().cast(),
                value.len() as c_int,
            )
        };
        let value = CStr::from_bytes_until_nul(&value).ok().filter(|_| outcome == abi::SUCCESS)?;
        Some(value.to_string_lossy().into_owned())
    }
}

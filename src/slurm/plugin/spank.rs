//! A safe wrapper of Slurm's public interface for SPANK plugins.

use std::ffi::{CStr, c_int};

use engine::Refusal;
use model::grant::Variable;

use super::abi::{self, Spank, SpankFunctions, SpankItem};
use super::host::c_string;

/// The step or task that a SPANK hook is called for. It must not be kept after the hook has returned.
pub struct Context {
    handle: Spank,
    functions: SpankFunctions,
}

impl Context {
    /// Wraps the handle that Slurm has given to a hook. If this program lacks the SPANK functions, it logs
    /// that and returns `None`.
    pub fn new(handle: Spank) -> Option<Self> {
        // SAFETY: these are Slurm's public functions, which are the same in every release.
        let functions = unsafe { SpankFunctions::find(libc::RTLD_DEFAULT) };
        Some(Self { handle, functions: functions.inspect_err(|error| log::error!("{error}")).ok()? })
    }

    /// Asks Slurm for one number about the job, step or task. `None` means that this hook cannot have it.
    fn item(&self, item: SpankItem) -> Option<u32> {
        let mut value = 0u32;
        // SAFETY: the handle is valid during the hook, and every item in our header has a value of 32 bits.
        let status = unsafe { (self.functions.spank_get_item)(self.handle, item, &raw mut value) };
        (status == abi::SPANK_SUCCESS).then_some(value)
    }

    /// Asks Slurm for a number that the step cannot run without, and blames the node if there is none.
    fn required_item(&self, item: SpankItem) -> Result<u32, Refusal> {
        self.item(item).ok_or_else(|| {
            Refusal::blaming_node(format!(
                "Slurm does not tell gpufence about the step's tasks (SPANK item {item})"
            ))
        })
    }

    /// Returns how many tasks the step has on this node.
    pub fn task_count(&self) -> Result<usize, Refusal> {
        Ok(self.required_item(abi::ITEM_LOCAL_TASK_COUNT)? as usize)
    }

    /// Returns the task's position, from 0, among the step's tasks on this node.
    pub fn task_index(&self) -> Result<usize, Refusal> {
        Ok(self.required_item(abi::ITEM_TASK_ID)? as usize)
    }

    /// Returns the task's process id.
    pub fn task_pid(&self) -> Result<u32, Refusal> {
        self.required_item(abi::ITEM_TASK_PID)
    }

    /// Whether this is the job's extern step, which adopts ssh logins and runs no task of the user's.
    pub fn is_extern_step(&self) -> bool {
        self.item(abi::ITEM_STEP_ID) == Some(abi::EXTERN_STEP)
    }

    /// Whether this is the extern or the batch step, before which nothing of the job can have run on this node.
    pub fn is_first_step(&self) -> bool {
        matches!(self.item(abi::ITEM_STEP_ID), Some(abi::EXTERN_STEP | abi::BATCH_STEP))
    }

    /// Whether this is an ordinary step with an id above 0, which shows that the job has had a step before
    /// this one, here or on another node.
    pub fn is_later_step(&self) -> bool {
        self.item(abi::ITEM_STEP_ID).is_some_and(|step| (1..abi::INTERACTIVE_STEP).contains(&step))
    }

    /// Returns the id of the user whose job it is, or `None` if Slurm does not say.
    pub fn owner(&self) -> Option<u32> {
        self.item(abi::ITEM_JOB_UID)
    }

    /// Returns how often the job has been requeued, or 0 if Slurm does not say.
    pub fn restart_count(&self) -> u32 {
        self.item(abi::ITEM_RESTART_COUNT).unwrap_or_default()
    }

    /// Returns the job's id, or `None` if this hook is not called for a job.
    pub fn job_id(&self) -> Option<u32> {
        self.item(abi::ITEM_JOB_ID)
    }

    /// Returns the job's id and the step's id, with 0 for one that Slurm does not give.
    pub fn job_and_step(&self) -> (u32, u32) {
        (self.job_id().unwrap_or_default(), self.item(abi::ITEM_STEP_ID).unwrap_or_default())
    }

    /// Returns the step's name as `squeue --steps` shows it, such as `12.0` or `12.batch`.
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

    /// Sets a variable in the task's environment, or unsets it if it has no value. A failure is blamed on the job.
    pub fn apply(&self, (name, value): &Variable) -> Result<(), Refusal> {
        let c_name = c_string(name);
        // SAFETY: the handle is valid during the hook, and Slurm copies both strings.
        let status = unsafe {
            match value {
                Some(value) => {
                    (self.functions.spank_setenv)(self.handle, c_name.as_ptr(), c_string(value).as_ptr(), 1)
                }
                None => (self.functions.spank_unsetenv)(self.handle, c_name.as_ptr()),
            }
        };
        if status == abi::SPANK_SUCCESS {
            Ok(())
        } else {
            Err(Refusal::blaming_job(format!("cannot set the variable {name} in the task")))
        }
    }

    /// Returns the value of a variable in the task's environment. `None` means that it is unset, or that it
    /// does not fit into 64 KiB.
    pub fn variable(&self, name: &str) -> Option<String> {
        let mut value = vec![0u8; 1 << 16];
        let (buffer, capacity) = (value.as_mut_ptr().cast(), value.len() as c_int);
        // SAFETY: the handle is valid during the hook, and the buffer has the capacity given.
        let status =
            unsafe { (self.functions.spank_getenv)(self.handle, c_string(name).as_ptr(), buffer, capacity) };
        let value = CStr::from_bytes_until_nul(&value).ok().filter(|_| status == abi::SPANK_SUCCESS)?;
        Some(value.to_string_lossy().into_owned())
    }
}

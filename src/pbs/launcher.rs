//! The launcher, `gpufence pbs-task`, which starts the rare task that MoM cannot start exactly after a launch hook.
//!
//! MoM runs it in the task's place, as the job's owner and inside the fence. It decodes the text that MoM would have
//! changed, applies the limits under which no hook could have run, and becomes the task.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::input::{Input, InputError};
use super::task::{TaskCommand, variable_survives_mom};

/// The first argument that makes the `gpufence` command the launcher.
pub const SUBCOMMAND: &str = "pbs-task";
/// The resources in which the server's hook keeps a job's `file` and `pvmem`, if they are too small for a hook.
pub const HELD_BACK_RESOURCES: [&str; 2] = ["gpufence_file", "gpufence_pvmem"];
/// The process limit that PBS sets for `file` and for `pvmem`.
const HELD_BACK_LIMITS: [Resource; 2] = [Resource::Fsize, Resource::As];
/// The start of the name of a variable whose value is another whole variable, encoded.
const ENCODED_PREFIX: &str = "GPUFENCE_ENCODED_";
/// The bytes that are encoded, as `%` and two hexadecimal digits.
const ENCODED_BYTES: &[u8] = b"%\"\\\n";

/// The limits that were held back from a job, in bytes and in the order of [`HELD_BACK_RESOURCES`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits([Option<u64>; 2]);

impl Limits {
    /// Reads the limits of an event's job. It fails if one is malformed or given twice.
    pub(super) fn read(input: Input) -> Result<Self, InputError> {
        let [file, memory] = HELD_BACK_RESOURCES.map(|resource| {
            let attribute = format!("job.Resource_List[{resource}]");
            let size = input.optional::<String>(&attribute)?;
            size.map(|size| bytes_in(&size).ok_or(InputError::Malformed(attribute))).transpose()
        });
        Ok(Self([file?, memory?]))
    }

    /// Lowers this process's limits to these. One that is lower already stays.
    fn apply(self) -> io::Result<()> {
        for (resource, bytes) in HELD_BACK_LIMITS.into_iter().zip(self.0) {
            if bytes.is_some_and(|bytes| getrlimit(resource).maximum.is_none_or(|present| bytes < present)) {
                setrlimit(resource, Rlimit { current: bytes, maximum: bytes })?;
            }
        }
        Ok(())
    }
}

/// Parses one of PBS's sizes, such as `1kb` or `2mw`, in which a word has 8 bytes. Returns `None` if it is malformed or
/// too large.
fn bytes_in(size: &str) -> Option<u64> {
    let size = size.to_ascii_lowercase();
    let (number, unit) = size.split_at(size.find(|c: char| !c.is_ascii_digit()).unwrap_or(size.len()));
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|&prefix| prefix == unit.trim_end_matches(['b', 'w']))?;
    number.parse::<u64>().ok()?.checked_mul((if unit.ends_with('w') { 8 } else { 1 }) << (10 * power))
}

/// Returns the command that has the program at `launcher` start `task` under `limits`.
pub(super) fn wrap(task: TaskCommand, limits: Limits, launcher: &Path) -> TaskCommand {
    let program = launcher.as_os_str().as_bytes().to_vec();
    let mut arguments = vec![program.clone(), SUBCOMMAND.into()];
    arguments
        .extend(limits.0.map(|bytes| bytes.map_or("-".to_owned(), |bytes| bytes.to_string()).into_bytes()));
    arguments.extend([&task.program].into_iter().chain(&task.arguments).map(|text| encode(text)));
    // Variables stay in the environment, since other users can read a process's arguments.
    let encode_if_needed = |(number, variable): (usize, Vec<u8>)| match variable_survives_mom(&variable) {
        true => variable,
        false => [format!("{ENCODED_PREFIX}{number}=").into_bytes(), encode(&variable)].concat(),
    };
    let environment = task.environment.into_iter().enumerate().map(encode_if_needed).collect();
    TaskCommand { program, arguments, environment }
}

/// Undoes [`wrap`], given the launcher's arguments and environment. Returns `None` if there are too few arguments.
fn unwrap(arguments: &[Vec<u8>], environment: Vec<Vec<u8>>) -> Option<(TaskCommand, Limits)> {
    let [_, _, file, memory, program, arguments @ ..] = arguments else { return None };
    let decode_if_needed = |variable: Vec<u8>| match variable.starts_with(ENCODED_PREFIX.as_bytes()) {
        true => decode(variable.splitn(2, |&byte| byte == b'=').last().unwrap_or_default()),
        false => variable,
    };
    let task = TaskCommand {
        program: decode(program),
        arguments: arguments.iter().map(|argument| decode(argument)).collect(),
        environment: environment.into_iter().map(decode_if_needed).collect(),
    };
    Some((task, Limits([file, memory].map(|bytes| String::from_utf8_lossy(bytes).parse().ok()))))
}

/// Replaces this process, which is the launcher, with its task. It returns only if that fails.
pub fn become_the_task() -> io::Error {
    let arguments: Vec<_> = std::env::args_os().map(OsString::into_vec).collect();
    let environment =
        std::env::vars_os().map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
    let Some((task, limits)) = unwrap(&arguments, environment.collect()) else {
        return io::Error::other("only PBS runs this command, to start a task; it is not for use by hand");
    };
    let program = Path::new(OsStr::from_bytes(&task.program));
    let mut command = Command::new(program);
    if arguments[0].starts_with(b"-") {
        // MoM has taken the launcher for the job's shell, and has marked it as a login shell.
        command.arg0(OsString::from_iter(["-".as_ref(), program.file_name().unwrap_or_default()]));
    } else if let Some(name) = task.arguments.first() {
        command.arg0(OsStr::from_bytes(name));
    }
    command.args(task.arguments.iter().skip(1).map(|argument| OsStr::from_bytes(argument))).env_clear();
    for variable in &task.environment {
        let mut parts = variable.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        command.env(parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    }
    let error = limits.apply().err().unwrap_or_else(|| command.exec());
    io::Error::new(error.kind(), format!("cannot run {}: {error}", program.display()))
}

/// Replaces each of [`ENCODED_BYTES`] in `text`.
fn encode(text: &[u8]) -> Vec<u8> {
    let encoded =
        |&byte| if ENCODED_BYTES.contains(&byte) { format!("%{byte:02x}").into_bytes() } else { vec![byte] };
    text.iter().flat_map(encoded).collect()
}

/// Undoes [`encode`]. A `%` that two hexadecimal digits do not follow is dropped.
fn decode(text: &[u8]) -> Vec<u8> {
    let mut parts = text.split(|&byte| byte == b'%');
    let mut decoded = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let byte =
            part.get(..2).and_then(|digits| u8::from_str_radix(&String::from_utf8_lossy(digits), 16).ok());
        decoded.extend(byte);
        decoded.extend(&part[if byte.is_some() { 2 } else { 0 }..]);
    }
    decoded
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pbs::task::tests::any_command;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(15), ..Default::default() })]

        #[test]
        fn any_command_gets_through_mom_and_the_launcher(task in any_command(), limits: [Option<u64>; 2]) {
            let wrapped = wrap(task.clone(), Limits(limits), "/usr/bin/gpufence".as_ref());
            prop_assert!(wrapped.survives_mom());
            prop_assert_eq!(unwrap(&wrapped.arguments, wrapped.environment), Some((task, Limits(limits))));
        }
    }

    #[test]
    fn sizes_are_read_in_bytes() {
        let sizes = ["0b", "12", "1kb", "100MB", "2kw", "kb", "1xb", "99999999pb"].map(bytes_in);
        assert_eq!(sizes, [Some(0), Some(12), Some(1024), Some(100 << 20), Some(16384), None, None, None]);
    }
}

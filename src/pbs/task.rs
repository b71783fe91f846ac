//! A task's program, arguments and environment, as MoM passes them to a launch hook and takes them back.
//!
//! Once a launch hook has run, MoM starts whatever that hook returns. So all three must be returned byte for byte.

use model::grant::Variable;

use super::input::{Input, InputError};

/// MoM takes text between two of these for one value, even if it has line ends.
const QUOTES: &[u8] = b"\"\"\"";
/// What ends such a value, wherever it comes.
const END_OF_QUOTES: &[u8] = b"\"\"\"\n";

/// What a task is to run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskCommand {
    pub program: Vec<u8>,
    /// Its arguments, the first of which names the program. A job's script has none, since MoM makes them later.
    pub arguments: Vec<Vec<u8>>,
    /// Its variables, each as `NAME=VALUE`.
    pub environment: Vec<Vec<u8>>,
}

impl TaskCommand {
    /// Reads the command from a launch event, which begins with it. Since a value may have line ends, each one runs up
    /// to the next key. It fails if a key is missing, or if the job's own text imitates one.
    pub fn read(input: Input) -> Result<Self, InputError> {
        let cut_at = |text, attribute: &str| {
            split_once(text, format!("\npbs.event().{attribute}=").as_bytes())
                .ok_or_else(|| InputError::Missing(attribute.to_owned()))
        };
        for attribute in ["progname", "env", "job.id"] {
            input.required::<String>(attribute)?;
        }
        let (command, environment) = cut_at(cut_at(input.0, "job.id")?.0, "env")?;
        let malformed = |attribute: &str| InputError::Malformed(attribute.to_owned());
        let command = command.strip_prefix(b"pbs.event().progname=").ok_or_else(|| malformed("progname"))?;
        let environment = environment.strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));

        let mut values = Vec::<Vec<u8>>::new();
        for line in command.split(|&byte| byte == b'\n') {
            let Some(previous) = values.len().checked_sub(1) else {
                values.push(line.to_vec());
                continue;
            };
            match line.strip_prefix(format!("pbs.event().argv[{previous}]=").as_bytes()) {
                Some(value) => values.push(value.to_vec()),
                None if line.starts_with(b"pbs.event().argv[") => {
                    return Err(InputError::Imitated("argv".to_owned()));
                }
                None => values[previous].extend([b"\n", line].concat()),
            }
        }
        Ok(Self {
            program: values.remove(0),
            arguments: values,
            environment: split_environment(environment.ok_or_else(|| malformed("env"))?),
        })
    }

    /// Sets or unsets one variable.
    pub fn apply(&mut self, (name, value): &Variable) {
        let start = format!("{name}=");
        self.environment.retain(|variable| !variable.starts_with(start.as_bytes()));
        self.environment.extend(value.as_ref().map(|value| (start + value).into_bytes()));
    }

    /// Whether MoM reads [`Self::as_reply`] back as exactly this command.
    pub fn survives_mom(&self) -> bool {
        self.arguments.iter().chain([&self.program]).all(|text| survives_in_quotes(text))
            && self.environment.iter().all(|variable| variable_survives_mom(variable))
    }

    /// Returns the lines of a hook's result that have MoM start this command.
    pub fn as_reply(&self) -> Vec<u8> {
        let line = |key: &str, value: &[u8]| {
            [b"pbs.event().", key.as_bytes(), b"=", QUOTES, value, END_OF_QUOTES].concat()
        };
        let mut reply = line("progname", &self.program);
        for (index, argument) in self.arguments.iter().enumerate() {
            reply.extend(line(&format!("argv[{index}]"), argument));
        }
        let escaped: Vec<_> = self.environment.iter().map(|variable| escape(variable)).collect();
        reply.extend(line("env", &escaped.join(&b',')));
        reply
    }
}

/// Whether MoM reads a variable back exactly. It takes a comma that follows a backslash for the variable's end,
/// however the two are escaped.
pub fn variable_survives_mom(variable: &[u8]) -> bool {
    survives_in_quotes(variable) && split_once(variable, b"\\,").is_none()
}

/// Whether MoM finds the true end of `text` when that stands between [`QUOTES`].
fn survives_in_quotes(text: &[u8]) -> bool {
    split_once(&[QUOTES, text].concat(), END_OF_QUOTES).is_none()
}

/// Splits MoM's list of variables into `NAME=VALUE` items, without the backslash that stands before each comma and
/// backslash in a value.
fn split_environment(text: &[u8]) -> Vec<Vec<u8>> {
    let (mut variables, mut bytes) = (Vec::new(), text.iter().copied());
    loop {
        let mut variable: Vec<_> = bytes.by_ref().take_while(|&byte| byte != b'=').collect();
        if variable.is_empty() && bytes.len() == 0 {
            return variables;
        }
        variable.push(b'=');
        while let Some(byte) = bytes.next().filter(|&byte| byte != b',') {
            variable.extend(if byte == b'\\' { bytes.next() } else { Some(byte) });
        }
        variables.push(variable);
    }
}

/// Puts a backslash before each comma and backslash.
fn escape(text: &[u8]) -> Vec<u8> {
    let escaped = |&byte: &u8| matches!(byte, b',' | b'\\').then_some(b'\\').into_iter().chain([byte]);
    text.iter().flat_map(escaped).collect()
}

/// Returns what comes before and after the first `separator` in `text`, or `None` if there is none.
fn split_once<'a>(text: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let start = text.windows(separator.len()).position(|window| window == separator)?;
    Some((&text[..start], &text[start + separator.len()..]))
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Any bytes but NUL, with many of those that mean something to MoM.
    fn text() -> impl Strategy<Value = Vec<u8>> {
        let special = prop::sample::select(b"\"\"\"\n\\,'=% ".to_vec());
        prop::collection::vec(prop_oneof![3 => special, 1 => 1..=u8::MAX], 0..12)
    }

    pub fn any_command() -> impl Strategy<Value = TaskCommand> {
        (text(), prop::collection::vec(text(), 0..4), prop::collection::vec(text(), 1..4)).prop_map(
            |(program, arguments, values)| {
                let named =
                    |(number, value): (usize, Vec<u8>)| [format!("V{number}=").into_bytes(), value].concat();
                TaskCommand {
                    program,
                    arguments,
                    environment: values.into_iter().enumerate().map(named).collect(),
                }
            },
        )
    }

    /// The start of a launch event, as `run_hook` in OpenPBS's `mom_hook_func.c` writes it.
    fn as_input(command: &TaskCommand) -> Vec<u8> {
        let mut input = [b"pbs.event().progname=", &command.program[..], b"\n"].concat();
        for (index, argument) in command.arguments.iter().enumerate() {
            input.extend([format!("pbs.event().argv[{index}]=").as_bytes(), argument, b"\n"].concat());
        }
        let escaped: Vec<_> = command.environment.iter().map(|variable| escape(variable)).collect();
        [&input, &b"pbs.event().env=\"\"\""[..], &escaped.join(&b','), b"\"\"\"\npbs.event().job.id=1\n"]
            .concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(15), ..Default::default() })]

        #[test]
        fn any_command_is_read_as_mom_wrote_it(command in any_command()) {
            prop_assert_eq!(TaskCommand::read(Input(&as_input(&command))), Ok(command));
        }
    }

    #[test]
    fn an_argument_that_imitates_a_key_is_refused() {
        for key in ["argv[0]", "env", "progname"] {
            let arguments = vec![b"sh".to_vec(), format!("x\npbs.event().{key}=y").into_bytes()];
            let command =
                TaskCommand { program: b"sh".to_vec(), arguments, environment: vec![b"A=1".to_vec()] };
            assert!(
                matches!(TaskCommand::read(Input(&as_input(&command))), Err(InputError::Imitated(_))),
                "{key}"
            );
        }
    }
}

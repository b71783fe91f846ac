//! What the hook is to do, as lines of tab-separated fields. `c_headers/gpufence.h` lists them.

use crate::fence::FenceError;
use crate::ffi::api::Message;
use crate::grant::{GrantError, Variable};
use crate::ledger::LedgerError;

/// Why an event is not accepted.
#[derive(Debug, PartialEq)]
pub enum Objection {
    /// This job or process cannot go ahead here now.
    Refuse(String),
    /// The host is at fault.
    Fail(String),
}

impl Objection {
    pub fn fail(cause: impl ToString) -> Self {
        Self::Fail(cause.to_string())
    }
}

impl From<GrantError> for Objection {
    fn from(error: GrantError) -> Self {
        Self::Refuse(error.to_string())
    }
}

impl From<LedgerError> for Objection {
    fn from(error: LedgerError) -> Self {
        match &error {
            // The lock is busy, which passes.
            _ if error.is_timeout() => Self::Refuse(error.to_string()),
            LedgerError::Held { .. } | LedgerError::Gpu(_) | LedgerError::Fence(FenceError::Ended(_)) => {
                Self::Refuse(error.to_string())
            }
            _ => Self::fail(error),
        }
    }
}

#[derive(Debug, Default)]
pub struct Orders(String);

impl Orders {
    /// No field can end its line or start another field.
    pub fn push(&mut self, fields: &[&str]) {
        let fields: Vec<_> = fields.iter().map(|field| field.replace(char::is_control, " ")).collect();
        self.0 += &(fields.join("\t") + "\n");
    }

    pub fn variable(&mut self, (name, value): &Variable) {
        match value {
            // PBS would cut the value at a bare comma.
            Some(value) => self.push(&["setenv", name, &value.replace(',', "\\,")]),
            None => self.push(&["unsetenv", name]),
        }
    }

    pub fn finish(mut self, log: &[Message], outcome: Result<(), Objection>) -> String {
        for (level, text) in log {
            self.push(&["log", if *level <= log::Level::Warn { "error" } else { "info" }, text]);
        }
        match outcome {
            Ok(()) => self.push(&["accept"]),
            Err(Objection::Refuse(reason)) => self.push(&["refuse", &reason]),
            Err(Objection::Fail(reason)) => self.push(&["fail", &reason]),
        }
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_forge_an_order() {
        let orders = Orders::default().finish(&[], Err(Objection::Refuse("no\naccept\t\0".to_owned())));
        assert_eq!(orders, "refuse\tno accept  \n");
    }
}

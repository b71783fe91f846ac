//! The orders that tell the hook what to do, as lines of tab-separated fields. `c_headers/gpufence.h` lists them.

use engine::{Blame, Refusal};
use model::grant::Variable;

use crate::ffi::api::Message;

/// The orders of one event so far.
#[derive(Debug, Default)]
pub struct Orders(String);

impl Orders {
    /// Adds one order. Control characters become spaces, so that no field can end its line or start another field.
    pub fn push(&mut self, fields: &[&str]) {
        let fields: Vec<_> = fields.iter().map(|field| field.replace(char::is_control, " ")).collect();
        self.0 += &(fields.join("\t") + "\n");
    }

    /// Adds the order that sets or unsets one of the task's variables.
    pub fn variable(&mut self, (name, value): &Variable) {
        match value {
            // PBS would cut the value at a bare comma.
            Some(value) => self.push(&["setenv", name, &value.replace(',', "\\,")]),
            None => self.push(&["unsetenv", name]),
        }
    }

    /// Adds the log and the verdict, and returns all orders. The verdict is `accept`, `fail` if the node is to blame,
    /// for which the hook may take the host offline, or else `refuse`. Warnings are passed on as errors.
    pub fn finish(mut self, log: &[Message], outcome: Result<(), Refusal>) -> String {
        for (level, text) in log {
            self.push(&["log", if *level <= log::Level::Warn { "error" } else { "info" }, text]);
        }
        match outcome {
            Ok(()) => self.push(&["accept"]),
            Err(refusal) if refusal.blame == Blame::Node => self.push(&["fail", &refusal.to_string()]),
            Err(refusal) => self.push(&["refuse", &refusal.to_string()]),
        }
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_forge_an_order() {
        let orders = Orders::default().finish(&[], Err(Refusal::blaming_job("no\naccept\t\0")));
        assert_eq!(orders, "refuse\tno accept  \n");
    }
}

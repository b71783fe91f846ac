//! Writes the LSF commands and options that would let a job start.

use gpufence::lsf::resources::{ANY_TYPE, TYPE_PREFIX};

use super::request::Span;
use crate::cluster::model::BarKind;
use crate::cluster::request::{Change, Chunk, Condition, Fix, FixWriter};
use crate::cluster::resource::Resource;
use crate::text::words::quoted;

/// Writes fixes as a `badmin` command that opens a host, a `bmod` command, or options for `bsub`.
pub struct LsfFixWriter {
    /// `None` for a request that has not been submitted.
    pub job_id: Option<String>,
    /// `None` if the requirement has parts that we could not write again.
    pub rewrite: Option<Rewrite>,
}

/// What we need in order to write a job's requirement again with other amounts.
pub struct Rewrite {
    /// The job's conditions. We offer no command that would have to change them.
    pub conditions: Vec<Condition>,
    /// The contents of the `select[]` sections, which a new requirement keeps.
    pub selects: Vec<String>,
    pub span: Span,
    /// Whether LSF has the resource for units of any type. It refuses a requirement with a name that it does not have.
    pub counts_any_type: bool,
    /// The number of bytes in the unit of `rusage[mem=N]`, if it is known.
    pub memory_unit: Option<u64>,
}

impl FixWriter for LsfFixWriter {
    /// Writes a command that opens a host which an administrator closed, or that changes the job's tasks and amounts.
    /// Returns `None` for any other change, or if the new request cannot be written.
    fn fix_for(&self, change: &Change) -> Option<Fix> {
        match change {
            Change::RemoveBar(host, bar) if bar.kind == BarKind::Closed => {
                let command = format!("badmin hopen {}", quoted(host));
                Some(Fix::new("As an administrator, when the host is ready", command))
            }
            Change::Request(chunk) => {
                let options = self.rewrite.as_ref()?.options(chunk)?;
                Some(match &self.job_id {
                    Some(id) => Fix::new("Change its request", format!("bmod {options} {}", quoted(id))),
                    None => Fix::new("Submit it with these options instead", options),
                })
            }
            _ => None,
        }
    }
}

impl Rewrite {
    /// Returns the options `-n` and `-R` that ask for the chunk, quoted for the shell. Returns `None` if the chunk has
    /// other conditions than the job, or memory that does not make one whole unit.
    fn options(&self, chunk: &Chunk) -> Option<String> {
        if chunk.conditions != self.conditions {
            return None;
        }
        let mut usage = Vec::new();
        for (resource, amount) in &chunk.amounts {
            match resource {
                Resource::AnyGpu if self.counts_any_type => usage.push(format!("{ANY_TYPE}={amount}")),
                Resource::Gpu(name) => usage.push(format!("{TYPE_PREFIX}{name}={amount}")),
                Resource::Memory => usage
                    .push(format!("mem={}", Some(amount / self.memory_unit?).filter(|&units| units > 0)?)),
                _ => {}
            }
        }
        let slots = *chunk.amounts.get(&Resource::Slots)?;
        let mut sections: Vec<_> = self.selects.iter().map(|select| format!("select[{select}]")).collect();
        sections.extend((!usage.is_empty()).then(|| format!("rusage[{}]", usage.join(":"))));
        match self.span {
            Span::Free => {}
            Span::OneHost => sections.push("span[hosts=1]".to_owned()),
            Span::Tiles(_) => sections.push(format!("span[ptile={slots}]")),
        }
        let requirement =
            if sections.is_empty() { String::new() } else { format!(" -R {}", quoted(&sections.join(" "))) };
        Some(format!("-n {}{requirement}", slots.saturating_mul(chunk.count)))
    }
}

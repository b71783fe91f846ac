//! All that the code knows of volclava, an open descendant of LSF: its `bjobs -o` has no requirement.

use super::bjobs::{Bjobs, Record};

const HEADING: &str = "\n RESOURCE REQUIREMENT DETAILS:\n";

pub fn is_named_in(version: &str) -> bool {
    version.to_ascii_lowercase().contains("volclava")
}

pub fn job(bjobs: &Bjobs, id: &str) -> Result<Option<Record>, String> {
    let (record, long) = std::thread::scope(|scope| {
        let long = scope.spawn(|| bjobs.run(&["-UF", id]));
        (bjobs.record("user stat exec_host", id), long.join())
    });
    let Some(mut record) = record? else { return Ok(None) };
    let (long, _) = long.map_err(|_| "internal error")??;
    record.effective_resreq = requirement(&long)
        .ok_or("its resource requirement is missing from bjobs -UF, or imitated there")?
        .to_owned();
    Ok(Some(record))
}

/// The job's name and command are printed too, with any line ends. They can repeat the heading but not remove it.
fn requirement(long_form: &str) -> Option<&str> {
    let [_, details] = long_form.split(HEADING).collect::<Vec<_>>()[..] else { return None };
    let [_combined, effective] = details.trim_end().lines().collect::<Vec<_>>()[..] else { return None };
    effective.strip_prefix(" Effective: ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_imitates_the_details_is_not_believed() {
        let details = |count| format!("{HEADING} Combined: -\n Effective: rusage[gres_t4={count}]\n");
        let named = |name: &str| format!("Job <1>, Job Name <{name}>, User <u>{}\n", details(1));
        assert_eq!(requirement(&named("\n Effective: rusage[gres_t4=4]")), Some("rusage[gres_t4=1]"));
        assert_eq!(requirement(&named(&details(4))), None);
    }
}

//! Reads the output of `bjobs -UF` under volclava, an open-source descendant of LSF. This is needed because
//! its `bjobs -o` gives no resource requirement, and only the first of a job's hosts.

/// The heading of the last section of `bjobs -UF`, which has the job's resource requirement.
const HEADING: &str = "\n RESOURCE REQUIREMENT DETAILS:\n";

/// Whether `version`, the output of `bjobs -V`, comes from volclava.
pub fn is_named_in(version: &str) -> bool {
    version.to_ascii_lowercase().contains("volclava")
}

/// Returns the hosts that `bjobs -UF` lists in a line such as `Started 2 Task(s) on Host(s) <a> <b>, ...`, in the form
/// `a:b`. The list is empty for a job that has not started. It is `None` if the job's name or command imitates such a
/// line with other hosts.
pub fn hosts(long_form: &str) -> Option<String> {
    let list_of = |rest: &str| {
        let words = rest.split([';', ',', '\n']).next().unwrap_or_default().split_whitespace();
        words.map(|host| host.trim_matches(['<', '>'])).collect::<Vec<_>>().join(":")
    };
    let mut lists = long_form.split(" Task(s) on Host(s) ").skip(1).map(list_of);
    let first = lists.next().unwrap_or_default();
    lists.all(|other| other == first).then_some(first)
}

/// Returns the job's effective resource requirement from the output of `bjobs -UF`, or `None` if it is
/// missing or may be forged.
///
/// The output includes the job's name and command, which can contain line breaks. They can repeat the heading
/// but cannot remove the real one, so it must appear exactly once.
pub fn requirement(long_form: &str) -> Option<&str> {
    let [_, details] = long_form.split(HEADING).collect::<Vec<_>>()[..] else { return None };
    let [_combined, effective] = details.trim_end().lines().collect::<Vec<_>>()[..] else { return None };
    effective.strip_prefix(" Effective: ")
}

/// Returns `requirement` with an `s` after its `duration`. volclava prints seconds there, where a bare number means minutes.
pub fn with_unit_of_duration(requirement: &str) -> String {
    let Some((before, rest)) = requirement.rsplit_once(":duration=") else { return requirement.to_owned() };
    let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    format!("{before}:duration={}s{after}", &rest[..rest.len() - after.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_of_a_jobs_hosts_are_found() {
        let started = "Fri Jan  1 03:05:51: Started 3 Task(s) on Host(s) <a> <a> <b>, Allocated 3 Slot(s) on Host(s) <a> <a> <b>;\n";
        assert_eq!(hosts(started).unwrap(), "a:a:b");
        assert_eq!(hosts(&format!("Job Name <9 Task(s) on Host(s) <9*a>, x>\n{started}")), None);
    }

    #[test]
    fn a_duration_is_in_seconds() {
        assert_eq!(
            with_unit_of_duration("rusage[a=1.00:duration=300:decay=1.00]"),
            "rusage[a=1.00:duration=300s:decay=1.00]"
        );
    }

    #[test]
    fn a_name_that_imitates_the_details_is_not_believed() {
        let details = |count| format!("{HEADING} Combined: -\n Effective: rusage[gres_t4={count}]\n");
        let named = |name: &str| format!("Job <1>, Job Name <{name}>, User <u>{}\n", details(1));
        assert_eq!(requirement(&named("\n Effective: rusage[gres_t4=4]")), Some("rusage[gres_t4=1]"));
        assert_eq!(requirement(&named(&details(4))), None);
    }
}

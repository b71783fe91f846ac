//! Reads a job's GPU reservation out of its effective resource requirement. A form that we do not understand
//! is refused, never guessed at.

use std::collections::BTreeMap;

use super::resources::TYPE_PREFIX;

/// The number of units that a job reserved, by the name of their LSF resource.
pub type Reservation = BTreeMap<String, usize>;

/// What a reserved count applies to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// Each of the job's hosts.
    Host,
    /// Each of the job's tasks.
    Task,
    /// The whole job, which has it on its first host.
    Job,
}

/// What is wrong with a job's resource requirement, worded for the user who submitted it.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RequirementError {
    #[error("alternatives (||) in rusage[] cannot reserve GPUs")]
    Alternatives,
    #[error("{name} cannot have a {keyword}: a unit is held for the whole job")]
    TimeLimited { name: String, keyword: String },
    #[error("{0} is reserved twice")]
    ReservedTwice(String),
    #[error("{name} is reserved per host, not by /{method}")]
    NotPerHost { name: String, method: String },
    #[error("{name}={number} is a fraction; reserve whole units")]
    Fraction { name: String, number: String },
    #[error("{name}={number} is not a number of units")]
    NotANumber { name: String, number: String },
    #[error("a compound or alternative resource requirement cannot reserve GPUs")]
    Compound,
    #[error("an unknown form of resource requirement cannot reserve GPUs")]
    UnknownForm,
    #[error("{0}[ is not closed")]
    Unclosed(String),
}

/// Returns how many units of each GPU resource the `rusage[]` sections of `requirement` reserve, without counts of 0. A
/// requirement that does not contain `gres_` reserves nothing, and is never refused. Any other fails for each form that
/// [`RequirementError`] lists.
pub fn reservation(requirement: &str) -> Result<Reservation, RequirementError> {
    let mut reservation = Reservation::new();
    if !requirement.contains(TYPE_PREFIX) {
        return Ok(reservation);
    }
    let usages = sections(requirement)?
        .into_iter()
        .filter(|(name, body)| *name == "rusage" && body.contains(TYPE_PREFIX));
    for (_, usage) in usages {
        if usage.contains("||") {
            return Err(RequirementError::Alternatives);
        }
        for group in usage.split(',') {
            add_group(group, &mut reservation)?;
        }
    }
    reservation.retain(|_, count| *count > 0);
    Ok(reservation)
}

/// Adds to `reservation` the GPU resources in one comma-separated group of an `rusage[]` section, such as
/// `mem=4:gres_t4=2`. A `duration` or `decay` applies to its whole group, so it is refused beside a GPU resource. It
/// also fails for a bad amount, or a resource that is in `reservation` already.
fn add_group(group: &str, reservation: &mut Reservation) -> Result<(), RequirementError> {
    let pairs = group.split(':').map(|item| item.split_once('=').unwrap_or((item, "")));
    let settings: Vec<_> = pairs.map(|(name, amount)| (name.trim(), amount.trim())).collect();
    let time_limit = settings.iter().find(|(name, _)| ["duration", "decay"].contains(name));
    for &(name, amount) in settings.iter().filter(|(name, _)| name.starts_with(TYPE_PREFIX)) {
        if let Some(&(keyword, _)) = time_limit {
            return Err(RequirementError::TimeLimited { name: name.into(), keyword: keyword.into() });
        }
        if reservation.insert(name.to_owned(), parse_count(name, amount)?).is_some() {
            return Err(RequirementError::ReservedTwice(name.into()));
        }
    }
    Ok(())
}

/// Parses the `amount` reserved of the resource `name` as a whole number of units. LSF prints it as `2.00`, and IBM's
/// LSF may add the reservation method, as in `2.00/host`. It fails for a fraction, a number above 65535, or a method
/// other than `host` or `job`.
fn parse_count(name: &str, amount: &str) -> Result<usize, RequirementError> {
    let (number, method) = amount.split_once('/').unwrap_or((amount, "host"));
    if !["host", "job"].contains(&method) {
        return Err(RequirementError::NotPerHost { name: name.into(), method: method.into() });
    }
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    match whole.parse::<u16>() {
        Ok(count) if fraction.bytes().all(|digit| digit == b'0') => Ok(count.into()),
        Ok(_) => Err(RequirementError::Fraction { name: name.into(), number: number.into() }),
        Err(_) => Err(RequirementError::NotANumber { name: name.into(), number: number.into() }),
    }
}

/// Splits a requirement such as `select[...] rusage[...]` into the name and content of each section. Brackets inside
/// quotes count as ordinary text. It fails if a section is not closed, or if anything else stands between them, as in a
/// compound requirement.
pub fn sections(requirement: &str) -> Result<Vec<(&str, &str)>, RequirementError> {
    let mut sections = Vec::new();
    let mut rest = requirement.trim();
    while !rest.is_empty() {
        let named =
            rest.split_once('[').filter(|(name, _)| name.bytes().all(|byte| byte.is_ascii_lowercase()));
        let Some((name, after)) = named else {
            let is_compound = requirement.contains('{');
            return Err(if is_compound { RequirementError::Compound } else { RequirementError::UnknownForm });
        };
        let (mut depth, mut open_quote) = (1, None);
        let end = after.find(|c| {
            match (open_quote, c) {
                (Some(quote), _) if c == quote => open_quote = None,
                (None, '"' | '\'') => open_quote = Some(c),
                (None, '[') => depth += 1,
                (None, ']') => depth -= 1,
                _ => {}
            }
            depth == 0
        });
        let end = end.ok_or_else(|| RequirementError::Unclosed(name.into()))?;
        sections.push((name, &after[..end]));
        rest = after[end + 1..].trim_start();
    }
    Ok(sections)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_rusage_reserves() {
        for (requirement, expected) in [
            ("select[type == local] order[r15s:pg] rusage[mem=4.00:gres_t4=2.00]", &[("gres_t4", 2)][..]),
            (
                "rusage[mem=9:duration=5m, gres_a=1/host] rusage[gres_b = 3:gres_c=0.00]",
                &[("gres_a", 1), ("gres_b", 3)],
            ),
            ("select[gres_t4>0 && hname!='] rusage[gres_t4=4] x['] span[hosts=1]", &[]),
            ("2*{rusage[mem=1]} + 1*{select[big]}", &[]),
            ("-", &[]),
        ] {
            let expected = expected.iter().map(|&(name, count)| (name.to_owned(), count)).collect();
            assert_eq!(reservation(requirement), Ok(expected), "{requirement}");
        }
    }

    #[test]
    fn what_we_do_not_understand_is_refused_by_name() {
        for (requirement, expected) in [
            ("rusage[gres_t4=0.50]", "gres_t4=0.50 is a fraction"),
            ("rusage[gres_t4=2.00:duration=1m:decay=0]", "cannot have a duration"),
            ("rusage[gres_t4=1.00/task]", "not by /task"),
            ("rusage[gres_t4=(1 2)]", "is not a number"),
            ("rusage[gres_t4=-1]", "is not a number"),
            ("rusage[gres_t4=1 || gres_k80=1]", "alternatives"),
            ("rusage[gres_t4=1] rusage[gres_t4=1]", "twice"),
            ("1*{rusage[gres_t4=1]} + 2*{select[big]}", "compound or alternative"),
            ("rusage[gres_t4=1", "not closed"),
        ] {
            let error = reservation(requirement).unwrap_err().to_string();
            assert!(error.contains(expected), "{requirement}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn quoted_text_never_reserves(text in r#"(rusage\[|gres_t4=4|[\]\[":, é])*"#) {
            let found = reservation(&format!("select[hname=='{text}'] rusage[gres_k80=1.00]"));
            prop_assert_eq!(found, Ok([("gres_k80".to_owned(), 1)].into()));
        }
    }
}

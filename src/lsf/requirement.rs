//! Reads what a job's resource requirement reserves of GPUs. A form that we do not understand is refused, never guessed at.

use engine::ledger::Lapse;

use super::resources::{NATIVE, TYPE_PREFIX};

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

/// What a requirement reserves of one resource that counts GPUs.
#[derive(Clone, Debug, PartialEq)]
pub struct Amount {
    pub resource: String,
    pub count: usize,
    /// The method that the requirement itself names. Without one, the site's configuration decides.
    pub method: Option<Method>,
    /// When LSF stops counting it, if that is before the job ends.
    pub lapse: Option<Lapse>,
}

/// What is wrong with a job's resource requirement, worded for the user who submitted it.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RequirementError {
    #[error("alternatives (||) in rusage[] cannot reserve GPUs; name one type, or gres_gpu for any type")]
    Alternatives,
    #[error("{0} is reserved twice; give it only once in rusage[]")]
    ReservedTwice(String),
    #[error("{name} cannot be reserved by /{method}; use /host, /task or /job")]
    UnknownMethod { name: String, method: String },
    #[error("{name}={number} is a fraction; reserve whole units")]
    Fraction { name: String, number: String },
    #[error("{name}={number} is not a number of units; give one whole number")]
    NotANumber { name: String, number: String },
    #[error(
        "a compound or alternative resource requirement cannot reserve GPUs; use a simple one, without braces"
    )]
    Compound,
    #[error(
        "gpufence cannot read this resource requirement; write each part as a section, such as select[] or rusage[]"
    )]
    UnknownForm,
    #[error("{0}[ is not closed; add the missing ]")]
    Unclosed(String),
}

/// Returns what the `rusage[]` sections of `requirement` reserve of our resources and of LSF's own count of GPUs, without
/// counts of 0. A requirement that names none of those reserves nothing, and is never refused. Any other fails for each
/// form that [`RequirementError`] lists.
pub fn amounts(requirement: &str) -> Result<Vec<Amount>, RequirementError> {
    let names_gpus = |text: &str| text.contains(TYPE_PREFIX) || text.contains(NATIVE);
    let mut amounts = Vec::new();
    if !names_gpus(requirement) {
        return Ok(amounts);
    }
    for (_, usage) in
        sections(requirement)?.iter().filter(|(name, body)| *name == "rusage" && names_gpus(body))
    {
        if usage.contains("||") {
            return Err(RequirementError::Alternatives);
        }
        for group in usage.split(',') {
            add_group(group, &mut amounts)?;
        }
    }
    amounts.retain(|amount| amount.count > 0);
    Ok(amounts)
}

/// Adds to `amounts` the GPU resources in one comma-separated group of an `rusage[]` section, such as
/// `mem=4:gres_t4=2`. A `duration` applies to its whole group. It fails for a bad amount, or for a resource that is in
/// `amounts` already.
fn add_group(group: &str, amounts: &mut Vec<Amount>) -> Result<(), RequirementError> {
    let pairs = group.split(':').map(|item| item.split_once('=').unwrap_or((item, "")));
    let settings: Vec<_> = pairs.map(|(name, value)| (name.trim(), value.trim())).collect();
    let setting = |key| settings.iter().find(|(name, _)| *name == key).map(|(_, value)| *value);
    let lapse = setting("duration").map(|duration| Lapse {
        seconds: parse_duration(duration),
        is_gradual: setting("decay").is_some_and(|decay| decay.parse() != Ok(0.0)),
    });
    for &(name, value) in settings.iter().filter(|(name, _)| name.starts_with(TYPE_PREFIX) || *name == NATIVE)
    {
        if amounts.iter().any(|earlier| earlier.resource == name) {
            return Err(RequirementError::ReservedTwice(name.into()));
        }
        let (number, method) =
            value.split_once('/').map_or((value, None), |(number, rest)| (number, Some(rest)));
        let method = method.map(|method| parse_method(name, method)).transpose()?;
        amounts.push(Amount { resource: name.to_owned(), count: parse_count(name, number)?, method, lapse });
    }
    Ok(())
}

/// Returns the seconds in a `duration` such as `90s`, `5m`, `2h` or `5`, which is in minutes. Any other form gives 0, so
/// that the units count as unreserved and are not offered to another job.
fn parse_duration(duration: &str) -> u64 {
    let in_unit = |suffix, seconds| Some((duration.strip_suffix(suffix)?, seconds));
    let (number, seconds) =
        in_unit('s', 1).or(in_unit('m', 60)).or(in_unit('h', 3600)).unwrap_or((duration, 60));
    number.parse::<u32>().map_or(0, |number| u64::from(number) * seconds)
}

/// Parses the word after the slash in an amount of the resource `name`, such as `2.00/host`.
fn parse_method(name: &str, method: &str) -> Result<Method, RequirementError> {
    match method.trim() {
        "host" => Ok(Method::Host),
        "task" => Ok(Method::Task),
        "job" => Ok(Method::Job),
        _ => Err(RequirementError::UnknownMethod { name: name.into(), method: method.into() }),
    }
}

/// Parses the reserved `number` of the resource `name` as a whole number of units. LSF prints it as `2.00`. It fails for
/// a fraction, or a number above 65535.
fn parse_count(name: &str, number: &str) -> Result<usize, RequirementError> {
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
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

    fn counts(requirement: &str) -> String {
        let amounts = amounts(requirement).unwrap().into_iter();
        amounts.map(|amount| format!("{}={} ", amount.resource, amount.count)).collect()
    }

    #[test]
    fn only_rusage_reserves() {
        for (requirement, expected) in [
            ("select[type == local] order[r15s:pg] rusage[mem=4.00:gres_t4=2.00]", "gres_t4=2 "),
            ("rusage[mem=9:duration=5m, gres_a=1/host] rusage[gres_b = 3:gres_c=0.00]", "gres_a=1 gres_b=3 "),
            (
                "select[(type == any ) && (ngpus>0)] order[r15s:pg] rusage[ngpus_physical=2.00/host] span[ptile=2]",
                "ngpus_physical=2 ",
            ),
            ("select[gres_t4>0 && hname!='] rusage[gres_t4=4] x['] span[hosts=1]", ""),
            ("2*{rusage[mem=1]} + 1*{select[big]}", ""),
            ("-", ""),
        ] {
            assert_eq!(counts(requirement), expected, "{requirement}");
        }
    }

    #[test]
    fn a_method_and_a_duration_are_kept() {
        let lapse = |seconds, is_gradual| Some(Lapse { seconds, is_gradual });
        for (usage, expected) in [
            ("gres_t4=1.00/task", (Some(Method::Task), None)),
            ("mem=100.00:gres_t4=1.00:duration=5:decay=1.00", (None, lapse(300, true))),
            ("gres_t4=1/job:duration=2h:decay=0.00", (Some(Method::Job), lapse(7200, false))),
            ("gres_t4=1:duration=(1 2)", (None, lapse(0, false))),
            ("mem=1:duration=5, gres_t4=1", (None, None)),
        ] {
            let amount = amounts(&format!("rusage[{usage}]")).unwrap().remove(0);
            assert_eq!((amount.method, amount.lapse), expected, "{usage}");
        }
    }

    #[test]
    fn what_we_do_not_understand_is_refused_by_name() {
        for (requirement, expected) in [
            ("rusage[gres_t4=0.50]", "gres_t4=0.50 is a fraction"),
            ("rusage[gres_t4=1.00/core]", "by /core"),
            ("rusage[gres_t4=(1 2)]", "is not a number"),
            ("rusage[gres_t4=-1]", "is not a number"),
            ("rusage[gres_t4=1 || gres_k80=1]", "alternatives"),
            ("rusage[gres_t4=1] rusage[gres_t4=1]", "twice"),
            ("1*{rusage[ngpus_physical=1]} + 2*{select[big]}", "compound or alternative"),
            ("rusage[gres_t4=1", "not closed"),
        ] {
            let error = amounts(requirement).unwrap_err().to_string();
            assert!(error.contains(expected), "{requirement}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn quoted_text_never_reserves(text in r#"(rusage\[|gres_t4=4|[\]\[":, é])*"#) {
            prop_assert_eq!(counts(&format!("select[hname=='{text}'] rusage[gres_k80=1.00]")), "gres_k80=1 ");
        }
    }
}

//! Reads our resources out of a job's effective requirement, and refuses what it does not understand.

use std::collections::BTreeMap;

use super::resources::TYPE_PREFIX;

/// How many units of each resource.
pub type Reservation = BTreeMap<String, usize>;

/// The error says what is wrong, in the submitter's terms.
pub fn reservation(requirement: &str) -> Result<Reservation, String> {
    let mut reservation = Reservation::new();
    if !requirement.contains(TYPE_PREFIX) {
        return Ok(reservation);
    }
    let usages = sections(requirement)?
        .into_iter()
        .filter(|(name, body)| *name == "rusage" && body.contains(TYPE_PREFIX));
    for (_, usage) in usages {
        if usage.contains("||") {
            return Err("alternatives (||) in rusage[] cannot reserve GPUs".to_owned());
        }
        // A duration covers what stands between the same commas.
        for group in usage.split(',') {
            let settings: Vec<_> =
                group.split(':').map(|item| item.split_once('=').unwrap_or((item, ""))).collect();
            for (name, amount) in settings.iter().map(|(name, amount)| (name.trim(), amount.trim())) {
                if !name.starts_with(TYPE_PREFIX) {
                    continue;
                }
                if let Some((key, _)) =
                    settings.iter().find(|(key, _)| ["duration", "decay"].contains(&key.trim()))
                {
                    return Err(format!(
                        "{name} cannot have a {}: a unit is held for the whole job",
                        key.trim()
                    ));
                }
                if reservation.insert(name.to_owned(), count(name, amount)?).is_some() {
                    return Err(format!("{name} is reserved twice"));
                }
            }
        }
    }
    reservation.retain(|_, count| *count > 0);
    Ok(reservation)
}

/// LSF prints `2.00`, and IBM's may add how it is counted.
fn count(name: &str, amount: &str) -> Result<usize, String> {
    let (number, method) = amount.split_once('/').unwrap_or((amount, "host"));
    if !["host", "job"].contains(&method) {
        return Err(format!("{name} is reserved per host, not by /{method}"));
    }
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    match whole.parse::<u16>() {
        Ok(count) if fraction.bytes().all(|digit| digit == b'0') => Ok(count.into()),
        Ok(_) => Err(format!("{name}={number} is a fraction; reserve whole units")),
        Err(_) => Err(format!("{name}={number} is not a number of units")),
    }
}

/// Splits `select[...] rusage[...]`. Brackets within quotes are text.
fn sections(requirement: &str) -> Result<Vec<(&str, &str)>, String> {
    let mut sections = Vec::new();
    let mut rest = requirement.trim();
    while !rest.is_empty() {
        let named =
            rest.split_once('[').filter(|(name, _)| name.bytes().all(|byte| byte.is_ascii_lowercase()));
        let Some((name, after)) = named else {
            let form = if requirement.contains('{') { "compound or alternative" } else { "unknown form of" };
            return Err(format!("a {form} resource requirement cannot reserve GPUs"));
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
        let end = end.ok_or_else(|| format!("{name}[ is not closed"))?;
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
            let error = reservation(requirement).unwrap_err();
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

//! The targets for LSF's resource requirements and configuration files.

use std::hint::black_box;

use advisor::check::lsf::resources;
use advisor::setup::lsf::conf;
use gpufence::lsf::requirement::{Amount, amounts};
use gpufence::lsf::resources::{NATIVE, TYPE_PREFIX};

use crate::Outcome;
use crate::files::Folder;

/// Parses a resource requirement. It may reserve only GPU resources that it names, and a section other than
/// `rusage[]` must not change the result.
pub fn requirement(input: &[u8]) -> Outcome {
    let text = std::str::from_utf8(input)?;
    let reserved = amounts(text);
    assert_eq!(amounts(&format!("select[type==any] {text}")), reserved);
    for Amount { resource: name, count, .. } in reserved? {
        assert!(
            (name.starts_with(TYPE_PREFIX) || name == NATIVE) && text.contains(&name) && count > 0,
            "it reserves {name}={count}"
        );
    }
    Ok(())
}

/// Reads a configuration file and a file that it may include, and checks the rows of one resource in them.
/// Splitting a line into cells must lose nothing but white space.
pub fn conf_file(input: &[u8]) -> Outcome {
    let folder = Folder::empty();
    let path = folder.write_conf_files(&["lsf.shared", "more.conf"], input);
    let lines = conf::read(&path)?;
    for (_, line) in &lines {
        assert_eq!(without_white_space(&conf::cells(line).concat()), without_white_space(line));
    }
    black_box(resources::check_declaration(&path, &lines, "gres_t4"));
    black_box(resources::check_location(&path, &lines, "gres_t4"));
    Ok(())
}

/// Returns `text` with all white space removed.
fn without_white_space(text: &str) -> String {
    text.split_whitespace().collect()
}

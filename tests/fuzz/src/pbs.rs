//! The targets for the attributes of a PBS job that the hook reads.

use std::hint::black_box;

use gpufence::config::PbsConfig;
use gpufence::pbs::request;

use crate::Outcome;

/// Parses an `exec_vnode`. A chunk that is put before it must add its own vnode, decide the primary host, and
/// change nothing else.
pub fn exec_vnode(input: &[u8]) -> Outcome {
    let (text, names) = (std::str::from_utf8(input)?, PbsConfig::default());
    let vnodes = request::gpu_vnodes(text, &names);
    for vnode in &vnodes {
        if let Some(unit) = request::unit_of("n1", vnode) {
            assert_eq!(request::vnode_of("n1", unit), *vnode);
        }
    }
    black_box(request::used_unit_vnodes(text));

    let longer = format!("(n0[gpu0]:ngpus=1)+{text}");
    assert_eq!(request::gpu_vnodes(&longer, &names), [&["n0[gpu0]"], &vnodes[..]].concat());
    Ok(())
}

/// Parses a `select`. One more chunk without GPUs must not change the wanted types, and one with GPUs of no
/// particular type must make any type do.
pub fn select(input: &[u8]) -> Outcome {
    let (text, names) = (std::str::from_utf8(input)?, PbsConfig::default());
    let wanted = request::wanted_types(text, &names);
    assert_eq!(request::wanted_types(&format!("1:ncpus=1+{text}"), &names), wanted);
    assert_eq!(request::wanted_types(&format!("1:ngpus=1+{text}"), &names), None);
    Ok(())
}

//! Reads back from a vnode's comment which of its units the hook does not offer, for `gpufence avail` and `why`.

use engine::node::outage::{PREFIX, RETURNS_BY_ITSELF};
use model::inventory::WITHHELD;

use super::request::{gpu_of_unit, unit_of};
use super::vnodes::POOL_COMMENT;
use super::wanted::NO_SUCH_UNIT;

/// The end of a pool's comment. In `(4 in all)`, the number is that of the units which are not offered.
pub const IN_ALL: &str = " in all)";

/// The units of one vnode that are left out of its count.
#[derive(Debug, PartialEq)]
pub struct Withdrawn {
    pub count: u64,
    /// Whether the vnode is a pool, and not that of one unit.
    pub is_pool: bool,
    /// Each GPU's name and why its units are left out, such as `gpu2: drained by ana`.
    pub cause: String,
}

/// Returns what `comment` says of units that `vnode` does not offer for the time being, if anything. A unit that no
/// longer exists, or that the site withholds, is not among them.
pub fn withdrawn_units(vnode: &str, comment: &str) -> Option<Withdrawn> {
    let text = comment.strip_prefix(PREFIX).filter(|text| !text.ends_with(RETURNS_BY_ITSELF))?;
    if let Some(text) = text.strip_prefix(POOL_COMMENT) {
        let (cause, count) = text.strip_suffix(IN_ALL)?.rsplit_once(" (")?;
        let is_only_withheld = cause.split("; ").all(|part| part.ends_with(WITHHELD));
        return Some(Withdrawn { count: count.parse().ok()?, is_pool: true, cause: cause.to_owned() })
            .filter(|_| !is_only_withheld);
    }
    let unit =
        unit_of(vnode.split('[').next()?, vnode).filter(|_| ![NO_SUCH_UNIT, WITHHELD].contains(&text))?;
    Some(Withdrawn { count: 1, is_pool: false, cause: format!("{}: {text}", gpu_of_unit(unit)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_and_a_pool_say_what_is_out_and_other_comments_say_nothing() {
        let read = |vnode, comment| withdrawn_units(vnode, comment).map(|units| (units.count, units.cause));
        assert_eq!(read("n1[gpu2p3]", "gpufence: drained by ana"), Some((1, "gpu2: drained by ana".into())));
        assert_eq!(read("n1[gpu12]", "gpufence: hot"), Some((1, "gpu12: hot".into())));
        assert_eq!(
            read("n1", "gpufence: not offered: gpu2: a (b) (4 in all)"),
            Some((4, "gpu2: a (b)".into()))
        );
        for comment in
            ["fan", "gpufence: the host has no such unit any more", "gpufence: x (returns by itself)"]
        {
            assert_eq!(read("n1[gpu2p3]", comment), None);
        }
        assert_eq!(read("n1", "gpufence: hot"), None);
    }
}

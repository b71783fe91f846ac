//! Finds the site's labels: the resources of a host's natural (main) vnode that are not consumable.
//!
//! A unit's vnode inherits none of them, yet it can supply its GPU only if it matches every label that the
//! job's chunk names. So they must be copied to it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The names and types of PBS's own labels, which `resourcedef` does not list.
const BUILT_IN: [(&str, &str); 2] = [("arch", "string"), ("vntype", "string_array")];

/// The type and value of one resource on a vnode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resource {
    /// The resource's type in PBS, such as `long`.
    pub kind: String,
    /// The resource's value, which is empty if it is unset.
    pub value: String,
}

/// A vnode's resources, by name.
pub type Resources = BTreeMap<String, Resource>;

impl Resource {
    /// Returns a resource of the PBS type `kind`, with `value` as text.
    pub fn new(kind: &str, value: impl ToString) -> Self {
        Self { kind: kind.to_owned(), value: value.to_string() }
    }
}

/// Returns the name and type of each resource that can be a label, given the text of PBS's `resourcedef`
/// file.
///
/// That file has lines such as `qlist type=string_array flag=h`. The flags `n` and `f` make a resource
/// consumable.
pub fn definitions(resourcedef: &str) -> impl Iterator<Item = (&str, &str)> {
    let custom = resourcedef.lines().filter_map(|line| {
        let words: Vec<_> = line.split('#').next()?.split_whitespace().collect();
        let setting = |key| words.iter().find_map(|word| word.strip_prefix(key));
        let is_consumable = setting("flag=").is_some_and(|flags| flags.contains(['n', 'f']));
        (!is_consumable).then_some((*words.first()?, setting("type=").unwrap_or("long")))
    });
    custom.chain(BUILT_IN)
}

/// Whether the text of `resourcedef` defines `resource` as one that is not consumable.
pub fn is_defined(resourcedef: &str, resource: &str) -> bool {
    definitions(resourcedef).any(|(name, _)| name == resource)
}

#[cfg(test)]
mod tests {
    #[test]
    fn consumables_are_no_labels() {
        let text = "# note\nngpus type=long flag=hn\r\n\nqlist\ttype=string_array flag=h # n\nscratch type=size flag=fh\ncuda flag=h";
        let found: Vec<_> = super::definitions(text).take(3).collect();
        assert_eq!(found, [("qlist", "string_array"), ("cuda", "long"), ("arch", "string")]);
    }
}

//! The site's labels: the natural vnode's resources that are not consumable.
//!
//! A child vnode inherits none, yet must match all that a chunk names in order to supply its GPU.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const BUILT_IN: [(&str, &str); 2] = [("arch", "string"), ("vntype", "string_array")];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resource {
    /// PBS's type, such as `long`.
    pub kind: String,
    /// Empty for none.
    pub value: String,
}

pub type Resources = BTreeMap<String, Resource>;

impl Resource {
    pub fn new(kind: &str, value: impl ToString) -> Self {
        Self { kind: kind.to_owned(), value: value.to_string() }
    }
}

/// The name and type of each resource that can be a label. `resourcedef` has lines such as
/// `qlist type=string_array flag=h`, where the flags `n` and `f` make a resource consumable.
pub fn definitions(resourcedef: &str) -> impl Iterator<Item = (&str, &str)> {
    let custom = resourcedef.lines().filter_map(|line| {
        let words: Vec<_> = line.split('#').next()?.split_whitespace().collect();
        let setting = |key| words.iter().find_map(|word| word.strip_prefix(key));
        let is_consumable = setting("flag=").is_some_and(|flags| flags.contains(['n', 'f']));
        (!is_consumable).then_some((*words.first()?, setting("type=").unwrap_or("long")))
    });
    custom.chain(BUILT_IN)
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

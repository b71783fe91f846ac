//! Reads from the server what the site itself has set on this host's vnodes: their GPUs, labels and sharing.
//!
//! Before gpufence first changes a site's vnode, it saves that vnode's count and types in two resources of its own. The
//! pairing is made from the saved counts, and `gpufence config pbs --remove` puts the saved values back.

use std::collections::BTreeMap;

use model::inventory::Inventory;

use super::groups;
use super::host::Listed;
use super::labels::{self, Resource, Resources};
use super::pairing::{Pairing, SiteVnode};
use super::request::{unit_of, vnode_of};
use super::vnodes::{Attributes, BINDINGS, Round, available};
use super::wanted::Wanted;

/// The resource that keeps the site's count of GPUs, or [`UNSET`].
pub const SAVED_COUNT: &str = "gpufence_saved_count";
/// The resource that keeps the site's types.
pub const SAVED_TYPES: &str = "gpufence_saved_types";
/// The saved count of a vnode that had none.
const UNSET: &str = "-1";
const MAX_NUMA_VNODES: usize = 256;

/// Whether gpufence has saved this vnode's count and types. That is no longer so once it has been removed.
pub fn is_saved(vnode: &Attributes) -> bool {
    available(vnode, SAVED_COUNT).is_some()
}

/// Whether this value of `sharing` gives a job the whole host. MoM exits at SIGHUP if only some of its vnodes have it.
pub fn is_whole_host(sharing: &str) -> bool {
    sharing.ends_with("exclhost")
}

/// Returns the vnode that decides the host's `sharing`, and its value in `listed`. That is one of the site's vnodes
/// that gives a job the whole host, if `wanted` knows such a vnode, and otherwise the natural vnode.
pub fn sharing<'a>(host: &str, wanted: &Wanted, listed: &'a Listed) -> Option<(&'a String, &'a String)> {
    let mut of_the_site =
        listed.sharing.iter().filter(|(vnode, _)| *vnode == host || wanted.others.contains(*vnode));
    of_the_site.find(|(_, sharing)| is_whole_host(sharing)).or(listed.sharing.get_key_value(host))
}

impl Round<'_> {
    /// Updates in `wanted` all that is the site's to decide. `was_settled` says that the server had everything in the
    /// last round. The labels are left as they are if the resources' `definitions` are not known.
    pub(super) fn survey(
        &self,
        wanted: &mut Wanted,
        listed: &Listed,
        node: &Inventory,
        definitions: Option<&str>,
        was_settled: bool,
    ) {
        self.add_other_vnodes(wanted, listed);
        let is_first_sight = wanted.has_own_resources && !is_saved(self.natural);
        if is_first_sight {
            // These may be left over from an installation that has been removed.
            wanted.offers.retain(|vnode, _| self.read(vnode).is_some());
        }
        if wanted.has_own_resources && !node.is_empty() {
            self.pair(wanted, node);
        }
        // A job can add lines to a round's list of vnodes, so the server must confirm what that says.
        match sharing(self.host, wanted, listed) {
            Some((_, value)) if wanted.sharing.as_ref() == Some(value) => {}
            Some((vnode, value))
                if self.read(vnode).is_none_or(|found| found.get("sharing") != Some(value)) => {}
            found => wanted.sharing = found.map(|(_, value)| value.clone()),
        }
        wanted.bindings = self.natural.clone();
        wanted.bindings.retain(|name, _| BINDINGS.contains(&name.as_str()));
        if let Some(definitions) = definitions {
            self.copy_all_labels(wanted, definitions, was_settled);
        }
    }

    /// Returns the resources that save the count and types of the site's vnode `found`. There are none if that has
    /// been done, if the host has no GPUs, or if the server lacks those resources.
    pub(super) fn resources_to_save(&self, wanted: &Wanted, found: &Attributes) -> Resources {
        if is_saved(found) || !wanted.has_gpus() || !wanted.has_own_resources {
            return Resources::new();
        }
        let values =
            [&self.names.count_resource.0, &self.names.type_resource.0].map(|name| available(found, name));
        // Version 0.2.0 set these values, and did not save the site's.
        let are_ours = values == [Some("0"), Some(&wanted.all_types())];
        let [count, types] = values.map(|value| value.filter(|_| !are_ours));
        Resources::from([
            (SAVED_COUNT.to_owned(), Resource::new("long", count.unwrap_or(UNSET))),
            (SAVED_TYPES.to_owned(), Resource::new("string_array", types.unwrap_or_default())),
        ])
    }

    /// Adds the vnodes in `listed` that the server confirms to be this host's, and those that PBS's own cgroups hook
    /// makes for sockets, which are named `host[0]`, `host[1]` and so on.
    fn add_other_vnodes(&self, wanted: &mut Wanted, listed: &Listed) {
        let is_the_sites = |vnode: &str, found: Attributes| {
            // The site may have named a vnode as we name those of units, but ours have no CPUs.
            let has_cpus = available(&found, "ncpus").is_some_and(|count| count != "0");
            available(&found, "host") == available(self.natural, "host")
                && (has_cpus || unit_of(self.host, vnode).is_none())
        };
        for vnode in
            listed.vnodes.iter().filter(|vnode| *vnode != self.host && !wanted.offers.contains_key(*vnode))
        {
            if !wanted.others.contains(vnode)
                && self.read(vnode).is_some_and(|found| is_the_sites(vnode, found))
            {
                wanted.others.insert(vnode.clone());
            }
        }
        for vnode in (0..MAX_NUMA_VNODES).map(|number| vnode_of(self.host, &number.to_string())) {
            if !wanted.others.contains(&vnode) && self.read(&vnode).is_none() {
                break;
            }
            wanted.others.insert(vnode);
        }
    }

    /// Pairs the GPUs of `node` with the site's vnodes anew, and logs it when that first fails. The pairing stays as it
    /// is if the server does not answer for one of them, or if the same counts no longer add up, as when a GPU is missing.
    fn pair(&self, wanted: &mut Wanted, node: &Inventory) {
        let site_vnode = |name: &str| {
            let found = self.read(name)?;
            let values = found.values().flat_map(|value| value.split(',')).map(str::to_owned).collect();
            Some(SiteVnode { name: name.to_owned(), count: self.site_count(&found), values })
        };
        let vnodes = wanted.others.iter().map(String::as_str).chain([self.host]).map(site_vnode);
        let Some(pairing) = vnodes.collect::<Option<_>>().map(|vnodes| Pairing::new(vnodes, node)) else {
            return;
        };
        if pairing.has_failed() {
            if pairing.counts == wanted.pairing.counts && is_saved(self.natural) {
                return;
            }
            log::warn!(
                "the GPU counts that the site has set on this host's vnodes add up to neither the host's GPUs nor its \
                 units, so each unit gets a vnode of its own; `gpufence check pbs` says how to correct the counts"
            );
        }
        wanted.pairing = pairing;
    }

    /// Returns the number of GPUs that the site has given the vnode `found`.
    fn site_count(&self, found: &Attributes) -> usize {
        let count = available(found, SAVED_COUNT).or(available(found, &self.names.count_resource.0));
        count.and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// Copies the labels of the natural vnode, and of each vnode that is paired with units but is no pool.
    fn copy_all_labels(&self, wanted: &mut Wanted, definitions: &str, was_settled: bool) {
        let ours = [
            &self.names.count_resource.0,
            &self.names.type_resource.0,
            groups::RESOURCE,
            SAVED_COUNT,
            SAVED_TYPES,
        ];
        let defined: BTreeMap<_, _> = labels::definitions(definitions)
            .filter(|(name, _)| !ours.iter().any(|own| own.eq_ignore_ascii_case(name)))
            .collect();
        let copy = |labels: &mut Resources, found: &Attributes| {
            // A label that the site has deleted is forgotten, since setting it would define it again.
            labels.retain(|name, label| {
                defined.contains_key(name.as_str()) && !(was_settled && label.value.is_empty())
            });
            labels.values_mut().for_each(|label| label.value.clear());
            for (name, kind) in &defined {
                labels.extend(
                    available(found, name).map(|value| (name.to_string(), Resource::new(kind, value))),
                );
            }
        };
        copy(&mut wanted.labels, self.natural);
        let mut paired = wanted.pairing.vnodes();
        paired.retain(|vnode| *vnode != self.host && !wanted.pools.contains_key(*vnode));
        wanted.paired_labels.retain(|vnode, _| paired.contains(vnode.as_str()));
        for (vnode, found) in paired.into_iter().filter_map(|vnode| Some((vnode, self.read(vnode)?))) {
            copy(wanted.paired_labels.entry(vnode.to_owned()).or_default(), &found);
        }
    }
}

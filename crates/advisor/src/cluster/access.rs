//! Narrows a cluster to what the caller could get, through the partitions or queues that lead to its nodes.

use std::cell::OnceCell;
use std::process::Command;
use std::time::Duration;

use super::error::{Error, Result};
use super::model::{Bar, BarKind, Node, Part};
use crate::text::words::some_of;

/// How long we wait for the system's list of a user's groups, which may come from a directory server.
const GROUPS_TIMEOUT: Duration = Duration::from_secs(10);

/// The user who runs the command.
pub struct Caller {
    pub id: u32,
    pub name: String,
    groups: OnceCell<Option<Vec<String>>>,
}

/// A Slurm partition, or a queue of PBS or LSF: the way by which a job reaches some nodes.
pub struct Route {
    pub name: String,
    /// Why it starts no job of the caller's, worded to follow its name, such as `is inactive`. `None` if it does.
    pub refusal: Option<String>,
}

/// All the partitions or queues of a cluster.
pub struct Routes {
    /// The scheduler's word for one: `partition` or `queue`.
    pub noun: &'static str,
    pub all: Vec<Route>,
}

impl Caller {
    /// Looks up the user who runs this process. One that has no name is known by its number.
    pub fn of_this_process() -> Self {
        let id = rustix::process::getuid().as_raw();
        Self { id, name: kernel::users::name_of(id).unwrap_or(id.to_string()), groups: OnceCell::new() }
    }

    /// Whether the user is in one of the `wanted` groups, or `None` if the system does not say. Like the schedulers, it
    /// goes by the system's database and not by the groups of this process.
    pub fn is_in_any<'a>(&self, mut wanted: impl Iterator<Item = &'a str>) -> Option<bool> {
        let look_up = || {
            let mut command = Command::new("/usr/bin/id");
            let output =
                kernel::command::output(command.args(["-Gnz", "--", &self.name]), GROUPS_TIMEOUT, 1 << 20);
            let names = output.ok().filter(|output| !output.stdout.is_empty())?.stdout;
            Some(String::from_utf8_lossy(&names).split_terminator('\0').map(str::to_owned).collect())
        };
        let groups = self.groups.get_or_init(look_up).as_ref()?;
        Some(wanted.any(|name| groups.iter().any(|group| group == name)))
    }
}

impl Routes {
    /// Bars each part to which no open route leads. `leading_to` returns the routes of a part, as positions in `all`.
    /// If a route is `chosen`, the others count for nothing and the parts beyond it are removed. Fails if there is no
    /// route of that name.
    pub fn apply(
        &self,
        nodes: &mut Vec<Node>,
        chosen: Option<&str>,
        leading_to: impl Fn(&Part) -> Vec<usize>,
    ) -> Result<()> {
        if let Some(name) = chosen.filter(|&name| self.all.iter().all(|route| route.name != name)) {
            let known = self.all.iter().map(|route| route.name.clone()).collect();
            return Err(Error::NoSuchRoute { noun: self.noun, name: name.to_owned(), known });
        }
        for node in nodes.iter_mut() {
            node.parts.retain_mut(|part| {
                let routes = leading_to(part).into_iter().map(|position| &self.all[position]);
                let routes: Vec<_> =
                    routes.filter(|route| chosen.is_none_or(|name| route.name == name)).collect();
                let refusal = self.refusal_of(&routes);
                part.bars.extend(refusal.map(|refusal| Bar::new(BarKind::Unreachable, Some(&refusal))));
                chosen.is_none() || !routes.is_empty()
            });
        }
        nodes.retain(|node| !node.parts.is_empty());
        Ok(())
    }

    /// Says why none of `routes` starts a job of the caller's, or returns `None` if one does.
    fn refusal_of(&self, routes: &[&Route]) -> Option<String> {
        let describe =
            |route: &&Route| Some(format!("the {} {} {}", self.noun, route.name, route.refusal.as_ref()?));
        let refusals: Vec<_> = routes.iter().map(describe).collect::<Option<_>>()?;
        Some(if refusals.is_empty() { format!("in no {}", self.noun) } else { some_of(&refusals) })
    }
}

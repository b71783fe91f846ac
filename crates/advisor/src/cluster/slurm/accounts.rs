//! Parses `scontrol show assoc_mgr`, which has the limits of each association and QOS and how much of them is in use,
//! and two tables of `sacctmgr` with what that leaves out.
//!
//! An association is an account, or a user within an account.

use std::collections::HashMap;

use crate::cluster::error::ExpectedHeading;

/// The first line of `scontrol show assoc_mgr`.
pub const HEADING: &str = "Current Association Manager state";
/// How many levels of accounts we follow upwards.
const MAX_DEPTH: usize = 64;

/// One limit that is set, such as the `gres/gpu=6(5)` of `MaxTRESPU=`.
#[derive(Clone)]
pub struct Limit {
    /// Slurm's name for the kind of limit, such as `MaxTRESPU`.
    pub key: String,
    /// The resource that it counts, such as `gres/gpu`. It is empty for a limit on jobs or on time.
    pub tres: String,
    pub max: u64,
    pub used: u64,
}

/// An account, or a user within one.
#[derive(Default)]
pub struct Association {
    pub account: String,
    /// `None` for the account itself.
    pub user: Option<u32>,
    /// Empty unless the association is for one partition only.
    pub partition: String,
    pub is_default: bool,
    pub limits: Vec<Limit>,
    parent: Option<String>,
}

/// A quality of service.
#[derive(Default)]
pub struct Qos {
    pub name: String,
    /// The limits on each job, and on all jobs together.
    pub limits: Vec<Limit>,
    /// The limits on each user who has had jobs in this QOS, by the user's number.
    by_user: Vec<(String, Vec<Limit>)>,
    /// The same for each account, by its name.
    by_account: Vec<(String, Vec<Limit>)>,
}

/// The QOS that one of the caller's associations may use.
pub struct QosAccess {
    pub account: String,
    pub partition: String,
    pub qos: Vec<String>,
    pub default_qos: Option<String>,
}

/// Which kind of record is being read.
#[derive(Clone, Copy, Default, PartialEq)]
enum Section {
    #[default]
    Other,
    Association,
    Qos,
    AccountsOfQos,
    UsersOfQos,
}

/// What has been read about associations and QOS.
#[derive(Default)]
pub struct Accounts {
    associations: Vec<Association>,
    /// The position in `associations` of each account's own, by its name.
    positions: HashMap<String, usize>,
    qos: Vec<Qos>,
    /// The flags of each QOS in lower case, if `sacctmgr` has listed them. One that scales the limits of associations
    /// has the flag `limitfactor`, which is ours.
    flags: HashMap<String, Vec<String>>,
    /// The QOS that each of the caller's associations may use, if `sacctmgr` has listed them.
    pub qos_access: Vec<QosAccess>,
    section: Section,
    /// The last line without a field. If limits on a user or an account follow, it says whose they are.
    next_member: Option<String>,
    /// The key of the first limit under the current heading.
    first_limit_key: Option<String>,
}

impl Accounts {
    /// Reads the next line of `scontrol show assoc_mgr`. A list of associations or of QOS replaces the one that an earlier
    /// input had. Fails if the line shows that a heading is missing or damaged, because limits would then be lost or
    /// charged to the wrong owner.
    pub fn add_line(&mut self, line: &str) -> Result<(), ExpectedHeading> {
        match line.trim() {
            HEADING => self.start(Section::Other),
            "Association Records" => {
                self.start(Section::Other);
                self.associations.clear();
                self.positions.clear();
            }
            "QOS Records" => {
                self.start(Section::Other);
                self.qos.clear();
            }
            "Account Limits" => self.start(Section::AccountsOfQos),
            "User Limits" => self.start(Section::UsersOfQos),
            "" => {}
            line if !line.contains('=') => self.next_member = Some(line.to_owned()),
            line => {
                // An association's comment is free text, and ends its record.
                let mut words = line.split(' ').take_while(|word| !word.starts_with("Comment="));
                return words.try_for_each(|word| self.add_word(word));
            }
        }
        Ok(())
    }

    /// Starts a record, or one of the lists within a QOS.
    fn start(&mut self, section: Section) {
        (self.section, self.next_member, self.first_limit_key) = (section, None, None);
    }

    /// Reads one `Key=value`. Fails as [`Self::add_line`] does.
    fn add_word(&mut self, word: &str) -> Result<(), ExpectedHeading> {
        let Some((key, value)) = word.split_once('=') else { return Ok(()) };
        let (name, number) = split_bracket(value);
        if ["QOS", "UserName"].contains(&key) && !value.is_empty() && number.is_empty() {
            return Err(ExpectedHeading::Record);
        } else if key == "ClusterName" {
            self.start(Section::Association);
            self.associations.push(Association::default());
        } else if key == "QOS" {
            self.start(Section::Qos);
            self.qos.push(Qos { name: name.to_owned(), ..Qos::default() });
        } else if ["Grp", "Max", "MinTRES"].iter().any(|start| key.starts_with(start)) {
            let expected = match key {
                _ if key.ends_with("PA") => ExpectedHeading::Account,
                _ if key.ends_with("PU") => ExpectedHeading::User,
                _ => ExpectedHeading::Record,
            };
            self.list_for(key, expected).ok_or(expected)?.extend(parse_limits(key, value));
        } else if self.section == Section::Association {
            let position = self.associations.len() - 1;
            let association = &mut self.associations[position];
            match key {
                "Account" => association.account = value.to_owned(),
                "UserName" if value.is_empty() => {
                    _ = self.positions.insert(association.account.clone(), position)
                }
                "UserName" => association.user = Some(number.parse().unwrap_or(u32::MAX)),
                "Partition" => association.partition = value.to_owned(),
                "ParentAccount" if !value.is_empty() => association.parent = Some(name.to_owned()),
                "DefAssoc" => association.is_default = value == "Yes",
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns the list to which the limit `key` belongs, or `None` if it does not follow the `expected` heading. Slurm
    /// prints each key once under a heading, so a first key that comes again shows that the next heading is missing.
    fn list_for(&mut self, key: &str, expected: ExpectedHeading) -> Option<&mut Vec<Limit>> {
        let new_member = self.next_member.take();
        if new_member.is_some() && matches!(self.section, Section::AccountsOfQos | Section::UsersOfQos) {
            self.first_limit_key = None;
        }
        match &self.first_limit_key {
            Some(first) if first == key => return None,
            Some(_) => {}
            None => self.first_limit_key = Some(key.to_owned()),
        }
        let (members, new_name) = match (expected, self.section) {
            (ExpectedHeading::Record, Section::Association) => {
                return Some(&mut self.associations.last_mut()?.limits);
            }
            (ExpectedHeading::Record, Section::Qos) => return Some(&mut self.qos.last_mut()?.limits),
            (ExpectedHeading::Account, Section::AccountsOfQos) => {
                (&mut self.qos.last_mut()?.by_account, new_member)
            }
            (ExpectedHeading::User, Section::UsersOfQos) => {
                let number = match new_member {
                    Some(heading) => Some(user_number_in(&heading)?.to_string()),
                    None => None,
                };
                (&mut self.qos.last_mut()?.by_user, number)
            }
            _ => return None,
        };
        members.extend(new_name.map(|name| (name, Vec::new())));
        Some(&mut members.last_mut()?.1)
    }

    /// Reads the rows `NAME|FLAGS|LIMIT FACTOR` that `sacctmgr` prints for all QOS.
    pub fn add_flags(&mut self, table: &str) {
        for row in table.lines() {
            let [name, flags, factor] = row.split('|').collect::<Vec<_>>()[..] else { continue };
            let flags = flags.split(',').chain((!factor.is_empty()).then_some("limitfactor"));
            self.flags.insert(name.to_owned(), flags.map(str::to_lowercase).collect());
        }
    }

    /// Reads the rows `ACCOUNT|PARTITION|QOS,...|DEFAULT QOS` that `sacctmgr` prints for the caller.
    pub fn add_qos_access(&mut self, table: &str) {
        for row in table.lines() {
            let [account, partition, qos, default] = row.split('|').collect::<Vec<_>>()[..] else { continue };
            let qos: Vec<_> = qos.split_terminator(',').map(str::to_owned).collect();
            let fallback = if let [only] = &qos[..] { only } else { "normal" };
            let default_qos =
                qos.iter().find(|name| *name == if default.is_empty() { fallback } else { default }).cloned();
            self.qos_access.push(QosAccess {
                account: account.to_owned(),
                partition: partition.to_owned(),
                qos,
                default_qos,
            });
        }
    }

    /// Whether the QOS has this flag, which must be in lower case. Returns `None` if its flags have not been read.
    pub fn has_flag(&self, qos: &str, flag: &str) -> Option<bool> {
        Some(self.flags.get(qos)?.iter().any(|own| own == flag))
    }

    /// Returns the QOS of this name, if it has been read.
    pub fn qos(&self, name: &str) -> Option<&Qos> {
        self.qos.iter().find(|qos| qos.name == name)
    }

    /// Returns all associations of a user.
    pub fn of_user(&self, user: u32) -> impl Iterator<Item = &Association> {
        self.associations.iter().filter(move |association| association.user == Some(user))
    }

    /// Whether associations have been read, and the user has none.
    pub fn lacks_user(&self, user: u32) -> bool {
        !self.associations.is_empty() && self.of_user(user).next().is_none()
    }

    /// Returns the names of the accounts in the [`Self::lineage`] of a job. An account in a list of who may use
    /// something stands for those below it too.
    pub fn names_above(&self, user: u32, account: &str, partition: &str) -> Vec<&str> {
        self.lineage(user, account, partition)
            .into_iter()
            .map(|association| association.account.as_str())
            .collect()
    }

    /// Returns the association under which a user's job runs, followed by its account and the accounts above that. It is
    /// empty if the user has no such association.
    pub fn lineage(&self, user: u32, account: &str, partition: &str) -> Vec<&Association> {
        let find =
            |partition| self.of_user(user).find(|own| own.account == account && own.partition == partition);
        let above = |lower: &&Association| {
            let name = if lower.user.is_some() { &lower.account } else { lower.parent.as_ref()? };
            Some(&self.associations[*self.positions.get(name)?])
        };
        std::iter::successors(find(partition).or_else(|| find("")), above).take(MAX_DEPTH).collect()
    }
}

impl Qos {
    /// Returns the limits on a user, or `None` if they are not shown because nobody has used this QOS.
    pub fn limits_on_user(&self, user: u32) -> Option<Vec<Limit>> {
        limits_on(&self.by_user, &user.to_string())
    }

    /// Returns the limits on an account, or `None` if they are not shown.
    pub fn limits_on_account(&self, account: &str) -> Option<Vec<Limit>> {
        limits_on(&self.by_account, account)
    }
}

/// Whether `line` begins an association's or a QOS's record, as only `scontrol show assoc_mgr` prints them.
pub fn starts_record(line: &str) -> bool {
    let line = line.trim_ascii_start();
    let is_qos =
        |rest: &str| split_bracket(rest.split(' ').next().unwrap_or_default()).1.parse::<u32>().is_ok();
    (line.starts_with("ClusterName=") && line.contains(" Account="))
        || line.strip_prefix("QOS=").is_some_and(is_qos)
}

/// Returns the number in the heading of a user's limits. That is `ann(1001)`, but in Slurm 22.05 only `1001`. Slurm
/// prints the number with a sign.
fn user_number_in(heading: &str) -> Option<u32> {
    let number = if heading.ends_with(')') { split_bracket(heading).1 } else { heading };
    number.parse::<i64>().ok().map(|number| number as u32)
}

/// Returns the limits of the member `name`. All members have the same ones, so a member that is not listed gets those
/// of another, with nothing used.
fn limits_on(members: &[(String, Vec<Limit>)], name: &str) -> Option<Vec<Limit>> {
    let unused = || Some(members.first()?.1.iter().map(|limit| Limit { used: 0, ..limit.clone() }).collect());
    members.iter().find(|(member, _)| member == name).map(|(_, limits)| limits.clone()).or_else(unused)
}

/// Parses the limits that are set in a value such as `4(2)`, `60` or `cpu=N(8),gres/gpu=6(5)`.
fn parse_limits<'a>(key: &'a str, value: &'a str) -> impl Iterator<Item = Limit> + 'a {
    value.split(',').filter_map(move |entry| {
        let (tres, figures) = entry.rsplit_once('=').unwrap_or(("", entry));
        let (max, used) = split_bracket(figures);
        let (max, used) = (max.parse().ok()?, used.parse::<f64>().unwrap_or(0.0) as u64);
        Some(Limit { key: key.to_owned(), tres: tres.to_owned(), max, used })
    })
}

/// Splits a text such as `ann(1001)` into what is before the brackets and what is in them, which may be empty.
pub fn split_bracket(text: &str) -> (&str, &str) {
    text.strip_suffix(')').and_then(|text| text.rsplit_once('(')).unwrap_or((text, ""))
}

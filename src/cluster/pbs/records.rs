//! PBS's objects as lists of attributes, from its JSON or its plain text.
//!
//! Its JSON is not always valid: keys repeat, and a value such as `nan` comes without quotes.

use crate::cluster::input::{self, Input, Outcome};

const MAX_DEPTH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Vnode,
    Job,
    Queue,
    Server,
    Resource,
    /// Nothing that we use.
    Other,
}

/// Keys are as in the plain text, such as `resources_available.ncpus`. Of a repeated key the last counts.
#[derive(Default)]
pub struct Attributes(pub Vec<(String, String)>);

impl Kind {
    pub fn of_json_key(key: &str) -> Option<Self> {
        let kinds =
            [("nodes", Self::Vnode), ("Jobs", Self::Job), ("Queue", Self::Queue), ("Server", Self::Server)];
        kinds.into_iter().find(|&(own, _)| own == key).map(|(_, kind)| kind)
    }

    /// A busy server has very many jobs, with many attributes each.
    fn keeps(self, key: &[u8]) -> bool {
        const OF_JOBS: [&[u8]; 7] = [
            b"job_state",
            b"queue",
            b"comment",
            b"exec_vnode",
            b"schedselect",
            b"Hold_Types",
            b"Resource_List",
        ];
        self != Self::Job
            || OF_JOBS
                .iter()
                .any(|own| key.strip_prefix(*own).is_some_and(|rest| rest.is_empty() || rest[0] == b'.'))
    }

    fn of_heading(line: &str) -> (Self, &str) {
        let kinds = [
            ("Job Id:", Self::Job),
            ("Queue", Self::Queue),
            ("Server", Self::Server),
            ("Resource", Self::Resource),
            ("Sched", Self::Other),
        ];
        let found = kinds.into_iter().find_map(|(word, kind)| {
            Some((kind, line.strip_prefix(word)?.trim_start_matches(':').strip_prefix(' ')?))
        });
        let (kind, name) = found.unwrap_or((Self::Vnode, line));
        (kind, name.trim())
    }
}

impl Attributes {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rev().find(|(own, _)| own == key).map(|(_, value)| value.as_str())
    }

    /// Those under `prefix`, such as `default_chunk.`.
    pub fn below(&self, prefix: &str) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_str())))
    }

    pub fn is(&self, key: &str, value: &str) -> bool {
        self.get(key).is_some_and(|own| own.eq_ignore_ascii_case(value))
    }
}

/// A heading and then an indented `key = value`, or what `qmgr` prints.
pub fn recognises(start: &[u8]) -> bool {
    let start = String::from_utf8_lossy(&start[..start.len().min(4096)]);
    let mut lines = start.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
    lines.next().is_some_and(|first| first.starts_with("create ") || first.starts_with("set "))
        || lines.next().is_some_and(|second| second.starts_with([' ', '\t']) && second.contains(" = "))
}

pub fn read_text(input: &mut Input, mut take: impl FnMut(Kind, String, Attributes)) -> Outcome<()> {
    let mut current: Option<(Kind, String, Attributes)> = None;
    let mut is_kept = false;
    input.for_lines(|line| {
        let attribute = line.strip_prefix(' ').and_then(|line| line.trim_start().split_once(" = "));
        match (&mut current, attribute, line.strip_prefix('\t')) {
            _ if line.trim().is_empty() || line.starts_with('#') || line.starts_with("create ") => {}
            (Some((kind, _, attributes)), Some((key, value)), _) => {
                is_kept = kind.keeps(key.as_bytes());
                attributes.0.extend(is_kept.then(|| (key.to_owned(), value.to_owned())));
            }
            // A long value is folded with a tab.
            (Some((_, _, attributes)), _, Some(more)) => attributes
                .0
                .last_mut()
                .filter(|_| is_kept)
                .into_iter()
                .for_each(|(_, value)| value.push_str(more)),
            _ if line.starts_with("set ") => {
                setting(line).into_iter().for_each(|(kind, name, attributes)| take(kind, name, attributes))
            }
            // A job's variable can span lines.
            (Some((Kind::Job, ..)), ..) if !line.starts_with("Job Id:") => {}
            _ if line.starts_with([' ', '\t']) => {}
            _ => {
                let (kind, name) = Kind::of_heading(line);
                if name.contains(' ') {
                    return Err(format!(
                        "`{line:.40}` is not the heading of a vnode, job, queue or resource"
                    ));
                }
                current
                    .replace((kind, name.to_owned(), Attributes::default()))
                    .into_iter()
                    .for_each(|(kind, name, attributes)| take(kind, name, attributes));
            }
        }
        Ok(())
    })?;
    current.into_iter().for_each(|(kind, name, attributes)| take(kind, name, attributes));
    Ok(())
}

/// A line of `qmgr -c 'print server'`.
fn setting(line: &str) -> Option<(Kind, String, Attributes)> {
    let (subject, value) = line.split_once(" = ")?;
    let (kind, name, key) = match subject.split(' ').collect::<Vec<_>>()[..] {
        [_, "server", key] => (Kind::Server, "", key),
        [_, "queue", name, key] => (Kind::Queue, name, key),
        [_, "resource", name, key] => (Kind::Resource, name, key),
        _ => return None,
    };
    Some((kind, name.to_owned(), Attributes(vec![(key.to_owned(), value.trim_matches('"').to_owned())])))
}

/// The object that comes next, by its members' names.
pub fn read_json(
    kind: Kind,
    input: &mut Input,
    mut take: impl FnMut(Kind, String, Attributes),
) -> Outcome<()> {
    input.for_members(b"{}", |input| {
        let name = input.key()?;
        let attributes = input.record(|input| {
            let mut scanner = Scanner { bytes: input.rest(), at: 0, kind, attributes: Attributes::default() };
            match scanner.value(Some(""), 0) {
                Some(()) => Ok(Some((scanner.attributes, scanner.at))),
                None if scanner.at >= scanner.bytes.len() => Ok(None),
                None => {
                    let line = input.line_number()
                        + memchr::memchr_iter(b'\n', &scanner.bytes[..scanner.at]).count();
                    Err(format!("line {line}: it is not JSON as PBS prints it"))
                }
            }
        })?;
        take(kind, name, attributes);
        Ok(())
    })
}

/// Its methods fail with `at` on the mistake, or at the end if the input is only too short.
struct Scanner<'a> {
    bytes: &'a [u8],
    at: usize,
    kind: Kind,
    attributes: Attributes,
}

impl<'a> Scanner<'a> {
    fn peek(&mut self) -> Option<u8> {
        self.at += self.bytes[self.at..].iter().take_while(|byte| byte.is_ascii_whitespace()).count();
        self.bytes.get(self.at).copied()
    }

    fn eat(&mut self, byte: u8) -> Option<bool> {
        let is_there = self.peek()? == byte;
        self.at += usize::from(is_there);
        Some(is_there)
    }

    fn scalar(&mut self) -> Option<&'a [u8]> {
        let is_quoted = self.eat(b'"')?;
        let rest = &self.bytes[self.at..];
        let length = if is_quoted {
            input::string_length(rest)
        } else {
            rest.iter().position(|byte| b",:{}[]\"\n".contains(byte))
        };
        self.at += length.map_or(rest.len(), |length| length + usize::from(is_quoted));
        Some(if is_quoted {
            &rest[..length?]
        } else {
            rest[..length.filter(|&length| length > 0)?].trim_ascii()
        })
    }

    /// Without a key, the value is only skipped.
    fn value(&mut self, key: Option<&str>, depth: usize) -> Option<()> {
        let close = match self.peek()? {
            b'{' => b'}',
            b'[' => b']',
            _ => {
                let value = self.scalar()?;
                self.attributes
                    .0
                    .extend(key.map(|key| (key.to_owned(), input::unescape(value).into_owned())));
                return (depth > 0).then_some(());
            }
        };
        (depth < MAX_DEPTH).then(|| self.at += 1)?;
        while !self.eat(close)? {
            if close == b']' {
                self.value(key, depth + 1)?;
            } else {
                let name = self.scalar()?;
                self.eat(b':')?.then_some(())?;
                let key = key.filter(|_| depth > 0 || self.kind.keeps(name));
                let key = key.map(|key| {
                    format!("{key}{}{}", if depth > 0 { "." } else { "" }, String::from_utf8_lossy(name))
                });
                self.value(key.as_deref(), depth + 1)?;
            }
            (self.eat(b',')? || self.peek()? == close).then_some(())?;
        }
        Some(())
    }
}

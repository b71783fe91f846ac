//! A window that moves over a scheduler's output, so that only one record is in memory at a time.

use std::borrow::Cow;
use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// 100,000 pods take about 1 GiB.
pub const MAX_BYTES: u64 = 16 << 30;
const MAX_RECORD_BYTES: usize = 16 << 20;
const BLOCK_BYTES: usize = 256 << 10;

/// What is wrong, without the file's name.
pub type Outcome<T> = Result<T, String>;

/// A command whose output a reader wants.
pub struct Query {
    pub words: Vec<String>,
    /// Whether there is no answer without it.
    pub is_needed: bool,
}

impl Query {
    /// `argument` comes last, as one word.
    pub fn needed(command: &str, argument: Option<&str>) -> Self {
        Self { words: command.split(' ').chain(argument).map(str::to_owned).collect(), is_needed: true }
    }

    pub fn optional(command: &str) -> Self {
        Self { is_needed: false, ..Self::needed(command, None) }
    }
}

pub struct Input<'a> {
    reader: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    start: usize,
    lines_dropped: usize,
    bytes_read: u64,
}

pub fn too_large() -> String {
    format!("it is larger than the limit of {} GiB", MAX_BYTES >> 30)
}

impl<'a> Input<'a> {
    pub fn new(reader: impl Read + 'a) -> Self {
        let reader = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader);
        Self { reader: Box::new(reader), buffer: Vec::new(), start: 0, lines_dropped: 0, bytes_read: 0 }
    }

    pub fn rest(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn skip(&mut self, length: usize) {
        self.start += length;
    }

    pub fn line_number(&self) -> usize {
        1 + self.lines_dropped + memchr::memchr_iter(b'\n', &self.buffer[..self.start]).count()
    }

    pub fn problem(&self, problem: impl std::fmt::Display) -> String {
        format!("line {}: {problem}", self.line_number())
    }

    /// At least doubles the rest, so that parsing it anew stays linear. False at the end.
    fn widen(&mut self) -> Outcome<bool> {
        self.lines_dropped = self.line_number() - 1;
        self.buffer.drain(..std::mem::take(&mut self.start));
        if self.buffer.len() >= MAX_RECORD_BYTES {
            return Err(self.problem(format!(
                "a record or line is longer than the limit of {} MiB",
                MAX_RECORD_BYTES >> 20
            )));
        }
        let wanted = self.buffer.len().max(BLOCK_BYTES) as u64;
        let length = (&mut self.reader)
            .take(wanted)
            .read_to_end(&mut self.buffer)
            .map_err(|error| error.to_string())?;
        self.bytes_read += length as u64;
        if self.bytes_read > MAX_BYTES { Err(too_large()) } else { Ok(length > 0) }
    }

    /// The next byte that is not white space. It stays in the input.
    pub fn peek(&mut self) -> Outcome<Option<u8>> {
        loop {
            self.start += self.rest().iter().take_while(|byte| byte.is_ascii_whitespace()).count();
            if !self.rest().is_empty() || !self.widen()? {
                return Ok(self.rest().first().copied());
            }
        }
    }

    /// `parse` answers with a value and its length, or with `None` if the record goes on past what it was shown.
    pub fn record<T>(&mut self, mut parse: impl FnMut(&Self) -> Outcome<Option<(T, usize)>>) -> Outcome<T> {
        loop {
            if let Some((value, length)) = parse(self)? {
                self.skip(length);
                return Ok(value);
            } else if !self.widen()? {
                return Err(self.problem("the output ends in the middle of this record"));
            }
        }
    }

    /// Each line, without white space at its end. An error from `take` gets the line's number.
    pub fn for_lines(&mut self, mut take: impl FnMut(&str) -> Outcome<()>) -> Outcome<()> {
        loop {
            let end = match memchr::memchr(b'\n', self.rest()) {
                Some(end) => end + 1,
                None if self.widen()? => continue,
                None if self.rest().is_empty() => return Ok(()),
                None => self.rest().len(),
            };
            take(String::from_utf8_lossy(&self.rest()[..end]).trim_end())
                .map_err(|problem| self.problem(problem))?;
            self.skip(end);
        }
    }

    /// The members of a JSON object or array whose bracket comes next.
    pub fn for_members(
        &mut self,
        [open, close]: &[u8; 2],
        mut take: impl FnMut(&mut Self) -> Outcome<()>,
    ) -> Outcome<()> {
        self.expect(*open)?;
        let mut is_first = true;
        while self.peek()? != Some(*close) {
            if !std::mem::take(&mut is_first) {
                self.expect(b',')?;
            }
            self.peek()?;
            take(self)?;
        }
        self.expect(*close)
    }

    /// A JSON key, with its colon.
    pub fn key(&mut self) -> Outcome<String> {
        self.expect(b'"')?;
        let key = self.record(|input| {
            Ok(string_length(input.rest()).map(|end| (unescape(&input.rest()[..end]).into_owned(), end + 1)))
        })?;
        self.expect(b':')?;
        self.peek()?;
        Ok(key)
    }

    fn expect(&mut self, wanted: u8) -> Outcome<()> {
        match self.peek()? {
            Some(byte) if byte == wanted => {
                self.skip(1);
                Ok(())
            }
            Some(_) => Err(self.problem(format!("it is not JSON: expected `{}`", char::from(wanted)))),
            None => Err(self.problem("the output ends too early")),
        }
    }
}

/// Up to the closing quote, from just after the opening one.
pub fn string_length(bytes: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr::memchr2(b'"', b'\\', bytes.get(at..)?)?;
        if bytes[at] == b'"' {
            return Some(at);
        }
        at += 2;
    }
}

/// PBS leaves some backslashes unescaped, and such a string stays as it is.
pub fn unescape(bytes: &[u8]) -> Cow<'_, str> {
    let raw = String::from_utf8_lossy(bytes);
    let parsed = raw.contains('\\').then(|| serde_json::from_str(&format!("\"{raw}\"")).ok()).flatten();
    parsed.map_or(raw, Cow::Owned)
}

//! Reads a scheduler's output through a moving buffer, so that only about one record is in memory at a time.

use std::borrow::Cow;
use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::error::{Error, Result};

/// The most that we read from one file or command. For comparison, 100,000 pods take about 1 GiB.
pub const MAX_BYTES: u64 = 16 << 30;
/// The longest record or line that we accept. This bounds the size of the buffer.
pub const MAX_RECORD_BYTES: usize = 16 << 20;
/// The least that we try to read at a time.
const BLOCK_BYTES: usize = 256 << 10;

/// A scheduler's command whose output we want to read.
pub struct Query {
    /// The program's name, followed by its arguments.
    pub words: Vec<String>,
    /// Whether a failure of the command is an error. If not, we answer without its output.
    pub is_required: bool,
}

impl Query {
    /// Makes a query that must succeed. `command` is split at spaces, and `argument` is appended as one word.
    pub fn required(command: &str, argument: Option<&str>) -> Self {
        Self { words: command.split(' ').chain(argument).map(str::to_owned).collect(), is_required: true }
    }

    /// Makes a query whose failure is ignored. `command` is split at spaces.
    pub fn optional(command: &str) -> Self {
        Self { is_required: false, ..Self::required(command, None) }
    }
}

/// A stream of a scheduler's output, with methods that parse it a line or a record at a time.
pub struct Input<'a> {
    reader: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    /// The offset in `buffer` of the first byte that has not been consumed.
    start: usize,
    /// How many lines have been removed from the front of `buffer`, for line numbers in errors.
    lines_dropped: usize,
    bytes_read: u64,
}

impl<'a> Input<'a> {
    /// Wraps a reader. A byte order mark is removed, and UTF-16 with such a mark is converted to UTF-8.
    pub fn new(reader: impl Read + 'a) -> Self {
        let reader = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader);
        Self { reader: Box::new(reader), buffer: Vec::new(), start: 0, lines_dropped: 0, bytes_read: 0 }
    }

    /// Returns the bytes that are in the buffer and not yet consumed. The stream may have more.
    pub fn rest(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Consumes the next `length` bytes of the buffer. `length` must not exceed that of [`Self::rest`].
    pub fn skip(&mut self, length: usize) {
        self.start += length;
    }

    /// Returns the line number of the next unconsumed byte, counting from 1.
    pub fn line_number(&self) -> usize {
        1 + self.lines_dropped + memchr::memchr_iter(b'\n', &self.buffer[..self.start]).count()
    }

    /// Wraps an error with the current line number.
    pub fn locate(&self, error: Error) -> Error {
        error.at_line(self.line_number())
    }

    /// Drops the consumed bytes and reads more into the buffer. Returns false at the end of the stream. Fails if the
    /// unconsumed bytes have reached [`MAX_RECORD_BYTES`], or the stream exceeds [`MAX_BYTES`]. It tries to at least
    /// double the unconsumed bytes, so that parsing a long record again after each call takes linear time overall.
    fn read_more(&mut self) -> Result<bool> {
        self.lines_dropped = self.line_number() - 1;
        self.buffer.drain(..std::mem::take(&mut self.start));
        if self.buffer.len() >= MAX_RECORD_BYTES {
            return Err(self.locate(Error::RecordTooLong));
        }
        let wanted = self.buffer.len().max(BLOCK_BYTES) as u64;
        let length = (&mut self.reader).take(wanted).read_to_end(&mut self.buffer).map_err(Error::Io)?;
        self.bytes_read += length as u64;
        if self.bytes_read > MAX_BYTES { Err(Error::TooLarge) } else { Ok(length > 0) }
    }

    /// Skips white space and returns the next byte without consuming it, or `None` at the end of the stream.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            self.start += self.rest().iter().take_while(|byte| byte.is_ascii_whitespace()).count();
            if !self.rest().is_empty() || !self.read_more()? {
                return Ok(self.rest().first().copied());
            }
        }
    }

    /// Parses and consumes one record. `parse` looks at [`Self::rest`], and returns the value and its length in bytes,
    /// or `None` if the record continues past the buffer; it is then called again with more of the stream. Fails if the
    /// stream ends first, or if the record is too long.
    pub fn read_record<T>(
        &mut self,
        mut parse: impl FnMut(&Self) -> Result<Option<(T, usize)>>,
    ) -> Result<T> {
        loop {
            if let Some((value, length)) = parse(self)? {
                self.skip(length);
                return Ok(value);
            } else if !self.read_more()? {
                return Err(self.locate(Error::TruncatedRecord));
            }
        }
    }

    /// Calls `visit` with each remaining line, even an empty one, without its trailing white space and with invalid
    /// UTF-8 replaced. The first error from `visit` ends the reading, and is returned with the line's number.
    pub fn for_each_line(&mut self, mut visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
        loop {
            let end = match memchr::memchr(b'\n', self.rest()) {
                Some(end) => end + 1,
                None if self.read_more()? => continue,
                None if self.rest().is_empty() => return Ok(()),
                None => self.rest().len(),
            };
            visit(String::from_utf8_lossy(&self.rest()[..end]).trim_end())
                .map_err(|error| self.locate(error))?;
            self.skip(end);
        }
    }

    /// Consumes the JSON object or array that comes next, whose brackets are `open` and `close`. Calls
    /// `visit` at the start of each member, and `visit` must consume that member.
    pub fn for_each_member(
        &mut self,
        [open, close]: &[u8; 2],
        mut visit: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.expect(*open)?;
        let mut is_first = true;
        while self.peek()? != Some(*close) {
            if !std::mem::take(&mut is_first) {
                self.expect(b',')?;
            }
            self.peek()?;
            visit(self)?;
        }
        self.expect(*close)
    }

    /// Consumes the key of a JSON object's member and the colon after it, and returns the key.
    pub fn read_key(&mut self) -> Result<String> {
        self.expect(b'"')?;
        let key = self.read_record(|input| {
            Ok(string_length(input.rest()).map(|end| (unescape(&input.rest()[..end]).into_owned(), end + 1)))
        })?;
        self.expect(b':')?;
        self.peek()?;
        Ok(key)
    }

    /// Consumes the next byte after any white space, and fails unless it is `wanted`.
    fn expect(&mut self, wanted: u8) -> Result<()> {
        match self.peek()? {
            Some(byte) if byte == wanted => {
                self.skip(1);
                Ok(())
            }
            Some(_) => Err(self.locate(Error::NotJson { expected: wanted.into() })),
            None => Err(self.locate(Error::Truncated)),
        }
    }
}

/// Returns the length of a JSON string's contents, given the bytes that follow its opening quote. Returns
/// `None` if the closing quote is not among them.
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

/// Decodes the escapes in a JSON string's contents. PBS leaves some backslashes unescaped, so a string with
/// an invalid escape is returned as it is.
pub fn unescape(bytes: &[u8]) -> Cow<'_, str> {
    let raw = String::from_utf8_lossy(bytes);
    let parsed = raw.contains('\\').then(|| serde_json::from_str(&format!("\"{raw}\"")).ok()).flatten();
    parsed.map_or(raw, Cow::Owned)
}

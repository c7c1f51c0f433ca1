//! A request's text: stop strings, and what is safe to stream.

/// The bytes of each token.
#[derive(Default)]
pub struct Pieces {
    bytes: Vec<Vec<u8>>,
    special: Vec<bool>,
}

impl Pieces {
    pub fn new(bytes: Vec<Vec<u8>>, special_tokens: &[u32]) -> Self {
        let mut special = vec![false; bytes.len()];
        for &token in special_tokens {
            if let Some(flag) = special.get_mut(token as usize) {
                *flag = true;
            }
        }
        Self { bytes, special }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Nothing for an id that the tokenizer lacks.
    pub(super) fn get(&self, token: u32, skip_special: bool) -> &[u8] {
        let token = token as usize;
        self.bytes.get(token).filter(|_| !(skip_special && self.special[token])).map_or(&[], Vec::as_slice)
    }
}

/// The bytes that have not been streamed yet. Any that could begin a stop string are among them.
#[derive(Default)]
pub(super) struct Text {
    held: Vec<u8>,
}

impl Text {
    /// Appends a piece. If that completes any of `stops`, cuts the text before the first to end, or with
    /// `include_stop` after it, and returns true.
    pub fn push(&mut self, piece: &[u8], stops: &[String], include_stop: bool) -> bool {
        let before = self.held.len();
        self.held.extend(piece);
        let found = stops.iter().filter_map(|stop| {
            let from = (before + 1).saturating_sub(stop.len());
            let start = from + memchr::memmem::find(self.held.get(from..)?, stop.as_bytes())?;
            Some(start..start + stop.len())
        });
        let first = found.min_by_key(|found| found.end);
        first.map(|found| self.held.truncate(if include_stop { found.end } else { found.start })).is_some()
    }

    /// Takes all that can no longer become part of a stop string or of a longer character.
    pub fn take(&mut self, stops: &[String], finished: bool) -> String {
        let mut end = self.held.len();
        if !finished {
            let begins_stop =
                |&start: &usize| stops.iter().any(|stop| stop.as_bytes().starts_with(&self.held[start..]));
            end = (0..end).find(begins_stop).unwrap_or(end);
            let tail = self.held[..end].utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
            if std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
                end -= tail.len();
            }
        }
        String::from_utf8_lossy(self.held.drain(..end).as_slice()).into_owned()
    }
}

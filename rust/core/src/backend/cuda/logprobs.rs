//! The launch that finds log-probabilities.

use super::Cuda;
use super::memory::Buffer;
use super::records::{View, records};
use crate::Result;
use crate::backend::{LogprobRequest, Logprobs};

records! {
    /// Its token's entry goes at `start`, and the likeliest tokens' follow.
    LogprobQuery { row: u32, token: u32, count: u32, start: u32 }
    Logprob { token: u32, value: f32 }
}

#[derive(Default)]
pub(super) struct Scratch {
    queries: Buffer<LogprobQuery>,
    entries: Buffer<Logprob>,
}

impl Scratch {
    pub(super) fn find(&mut self, cuda: &Cuda, logits: View, requests: &[LogprobRequest]) -> Result<Vec<Logprobs>> {
        let (mut queries, mut total) = (Vec::new(), 0);
        for &LogprobRequest { row, token, count } in requests {
            assert!(row < logits.rows as usize && token < logits.cols);
            let count = count.min(logits.cols as usize);
            queries.push(LogprobQuery { row: row as u32, token, count: count as u32, start: total as u32 });
            total += 1 + count;
        }
        let (uploaded, out) = (self.queries.upload(cuda, &queries)?, self.entries.resize(cuda, total)?);
        cuda.device.launch("find_logprobs", queries.len(), &[&logits, &uploaded, &out])?;
        let entries = self.entries.download(cuda, total)?;
        let answer = |query: &LogprobQuery| {
            let own = &entries[query.start as usize..][..=query.count as usize];
            let others = own[1..].iter().filter(|other| other.token != query.token);
            own[..1].iter().chain(others).map(|entry| (entry.token, entry.value)).collect()
        };
        Ok(queries.iter().map(answer).collect())
    }
}

//! The inputs and outputs of the stage calls on a GPU. The host never reads the per-request inputs, and the results
//! go straight to the caller's tensors.

use super::Cuda;
use super::memory::Buffer;
use super::records::{Address, CHUNK, THREADS, Values, View, records};
use super::sampling::Vocabulary;
use crate::Result;
use crate::backend::sampling::{Filters, RequestSampling, Sampling};
use crate::backend::{DraftCheck, DraftToken, Drafts, Dtype, Rows};

records! {
    Options { shared: Sampling, each: Address, columns: [Values; 5], key: u64, seed_couples: u32, unused: u32 }
    Start { anchors: Values, sampling: Address, previous: Address, requests: u32, vocab: u32, always_greedy: u32, unused: u32 }
    Submission {
        lengths: Values, positions: Values, tokens: Values, drawn: Address, draft_tokens: Address, requests: u32, width: u32,
        rows: u32, vocab: u32, knows_positions: u32, unused: u32,
    }
}

/// The requests of one call, with their sampling options.
pub struct Requests<'a> {
    pub count: usize,
    /// The options, given once for all or once for each request.
    pub each: &'a [RequestSampling],
    /// Temperature, top-k, top-p, min-p and seed, each [count], which take the place of those fields where given.
    pub columns: [Values; 5],
    /// Whether a seed from `columns` selects the coupled rule.
    pub seed_couples: bool,
    /// A random number, from which the device makes the keys of unseeded requests.
    pub key: u64,
}

impl Requests<'_> {
    pub fn filters(&self) -> Filters {
        let [_, top_k, top_p, min_p, _] = self.columns.map(Values::is_given);
        self.each.iter().fold(Filters { top_k, top_p, min_p }, |filters, each| filters.with(&each.sampling))
    }
}

/// What the sequential head starts from, and where the device puts it.
pub struct HeadInputs<'a> {
    /// Each request's anchor, [requests].
    pub anchors: Values,
    pub vocab: usize,
    pub always_greedy: bool,
    pub sampling: &'a mut Buffer<Sampling>,
    pub previous: &'a mut Buffer<u32>,
}

impl HeadInputs<'_> {
    pub(super) fn record(&mut self, cuda: &Cuda, requests: usize) -> Result<Start> {
        Ok(Start {
            anchors: self.anchors,
            sampling: self.sampling.resize(cuda, requests)?,
            previous: self.previous.resize(cuda, requests)?,
            requests: requests as u32,
            vocab: self.vocab as u32,
            always_greedy: self.always_greedy.into(),
            unused: 0,
        })
    }
}

/// Drafts that are submitted for verification.
pub struct SubmittedDrafts<'a> {
    /// How many of each request's drafts to verify, [requests].
    pub lengths: Values,
    /// The position in the text of each request's first draft, [requests]. It may be left out.
    pub positions: Values,
    /// The drafts, [requests, width].
    pub tokens: Values,
    pub width: usize,
    /// It is `None` for drafts that were made elsewhere.
    pub drawn: Option<DrawnRecords<'a>>,
    /// The shape of the target's logits.
    pub logits: [usize; 2],
}

/// What our own drafter recorded when it drew the drafts.
#[derive(Clone, Copy)]
pub struct DrawnRecords<'a> {
    pub draft_tokens: &'a Buffer<DraftToken>,
    pub sampling: &'a Buffer<Sampling>,
    /// Whether `sampling` includes the drafts' positions.
    pub knows_positions: bool,
}

/// Turns a stage's requests into records on the device, and counts its calls there.
pub struct RequestEncoder {
    first_round: u64,
    calls: Buffer<u64>,
    each: Buffer<Sampling>,
}

impl RequestEncoder {
    /// `first_round` comes from [`crate::backend::sampling::first_round`].
    pub fn new(first_round: u64) -> Self {
        Self { first_round, calls: Buffer::default(), each: Buffer::default() }
    }

    /// Returns the options as the kernels read them, and the address of the counter of calls.
    pub(super) fn record(&mut self, cuda: &Cuda, requests: &Requests) -> Result<(Options, Address)> {
        if self.calls.len() == 0 {
            self.calls.upload(cuda, &[self.first_round])?;
        }
        let marked = |&RequestSampling { sampling, is_seeded }: &RequestSampling| match is_seeded {
            true => Sampling { round: 1, ..sampling },
            false => Sampling { round: 0, key: 0, ..sampling },
        };
        let each: Vec<_> = requests.each.iter().map(marked).collect();
        let alike = each.windows(2).all(|pair| pair[0] == pair[1]);
        assert!(alike || each.len() == requests.count);
        // The room is kept even if it is not needed, so that other options allocate nothing.
        self.each.resize(cuda, requests.count)?;
        let options = Options {
            shared: each.first().copied().unwrap_or_default(),
            each: if alike { 0 } else { self.each.upload(cuda, &each)? },
            columns: requests.columns,
            key: requests.key,
            seed_couples: requests.seed_couples.into(),
            unused: 0,
        };
        Ok((options, self.calls.address()))
    }

    /// Prepares the head's inputs when it runs without a backbone. `positions` is [requests], or none.
    pub fn start_head(
        &mut self,
        cuda: &Cuda,
        requests: &Requests,
        mut begin: HeadInputs,
        positions: Values,
    ) -> Result<()> {
        let ((options, calls), start) = (self.record(cuda, requests)?, begin.record(cuda, requests.count)?);
        cuda.device.launch("start_head", 1, &[&options, &calls, &start, &positions])
    }

    /// Fills `checks`, and for drafts made elsewhere `draft_tokens`. A request with bad input gets no depths to verify.
    pub fn make_checks(
        &mut self,
        cuda: &Cuda,
        requests: &Requests,
        drafts: &SubmittedDrafts,
        draft_tokens: &mut Buffer<DraftToken>,
        checks: &mut Buffer<DraftCheck>,
    ) -> Result<()> {
        let ((options, calls), count) = (self.record(cuda, requests)?, requests.count);
        let (draft_tokens, drawn, knows_positions) = match drafts.drawn {
            Some(DrawnRecords { draft_tokens, sampling, knows_positions }) => {
                (draft_tokens.address(), sampling.address(), knows_positions)
            }
            None => (draft_tokens.resize(cuda, count * drafts.width)?, 0, false),
        };
        let submission = Submission {
            lengths: drafts.lengths,
            positions: drafts.positions,
            tokens: drafts.tokens,
            drawn,
            draft_tokens,
            requests: count as u32,
            width: drafts.width as u32,
            rows: drafts.logits[0].min(u32::MAX as usize) as u32,
            vocab: drafts.logits[1] as u32,
            knows_positions: knows_positions.into(),
            unused: 0,
        };
        cuda.device.launch("make_checks", 1, &[&options, &calls, &submission, &checks.resize(cuda, count)?])
    }
}

impl Cuda {
    /// Writes tokens (i64) and, if given, confidences (f32), each [requests, width].
    pub fn show_drafts(&self, drafts: &Drafts<Self>, tokens: Values, confidence: Values) -> Result<()> {
        let (draft_tokens, count, width) =
            (drafts.draft_tokens.address(), drafts.draft_tokens.len(), drafts.width as u32);
        self.device.launch(
            "show_drafts",
            count.div_ceil(THREADS),
            &[&draft_tokens, &(count as u32), &width, &tokens, &confidence],
        )
    }

    /// Writes the logits of `q` by token id: f32, [requests · width, vocab].
    pub fn show_logits(
        &self,
        drafts: &Drafts<Self>,
        sampling: &Buffer<Sampling>,
        vocab: usize,
        out: Values,
    ) -> Result<()> {
        let (vocabulary, draft_tokens) = (Vocabulary::from(drafts.vocabulary), drafts.draft_tokens.address());
        let (width, vocab) = (drafts.width as u32, vocab as u32);
        drafts.logits.iter().zip(0u32..).try_for_each(|(logits, depth)| {
            let blocks = View { cols: vocab, ..logits.record() }.tiles(CHUNK);
            self.device.launch(
                "show_logits",
                blocks,
                &[&logits.record(), &vocabulary, &draft_tokens, &sampling.address(), &depth, &width, &vocab, &out],
            )
        })
    }

    /// Copies rows to a contiguous f32 tensor of their shape.
    pub fn show_rows(&self, rows: Rows<Self>, out: Values) -> Result<()> {
        let out = View::contiguous(out.address(), Dtype::F32, rows.rows(), rows.cols());
        self.copy_rows(rows.into(), 0, 1.0, out, 0)
    }

    /// Writes what [`crate::backend::Backend::verify`] found as i64: [requests], and [requests, width + 1].
    pub fn show_verdict(&self, results: &Buffer<i32>, width: usize, accepted: Values, tokens: Values) -> Result<()> {
        let requests = results.len() / (width + 2);
        let (results, count, width) = (results.address(), requests as u32, width as u32);
        self.device.launch("show_verdict", requests.div_ceil(THREADS), &[&results, &count, &width, &accepted, &tokens])
    }
}

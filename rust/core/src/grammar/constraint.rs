//! One request's place in its grammar.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::compiler::unusable;
use crate::Result;
use crate::backend::DraftToken;
use crate::backend::sampling::mask_row;

/// The tokens that may come at one position.
#[derive(Clone)]
pub struct Mask {
    allowed: Arc<SimpleVob>,
    /// The only one, if there is no choice.
    pub forced: Option<u32>,
}

impl Mask {
    /// Returns `None` if the grammar is complete, so that nothing but an end token may follow.
    fn of(matcher: &mut Matcher) -> Result<Option<Self>> {
        if matcher.is_stopped() && !matcher.is_error() {
            return Ok(None);
        }
        let allowed = matcher.compute_mask().map_err(unusable)?;
        let (count, tokens) = (allowed.num_set(), matcher.tok_env().map_err(unusable)?);
        let ends = tokens.tok_trie().eos_tokens().iter().filter(|&&token| allowed.is_allowed(token)).count();
        if ends == count && matcher.is_accepting().map_err(unusable)? {
            return Ok(None);
        }
        let forced = allowed.first_bit_set().filter(|_| count == 1).map(|token| token as u32);
        Ok(Some(Self { allowed: Arc::new(allowed), forced }))
    }

    pub fn allows(&self, token: u32) -> bool {
        (token as usize) < self.allowed.len() && self.allowed.is_allowed(token)
    }

    /// Returns a bit for each token, in the form that [`crate::backend::Backend::mask`] takes.
    pub fn bits(&self) -> &[u32] {
        self.allowed.as_slice()
    }

    /// Sets the logits of all other tokens to −∞.
    pub fn apply(&self, logits: &mut [f32]) {
        mask_row(self.bits(), logits);
    }
}

/// A grammar, after the tokens that a request has emitted.
pub struct Constraint {
    /// Matchers are boxed because they are large, and every request has room for a constraint.
    matcher: Box<Matcher>,
    /// The mask for the next token.
    next: Option<Mask>,
    ahead: Mutex<Lookahead>,
}

/// A walk beyond the emitted tokens. Its masks serve first to draft, and then to verify the drafts that are reached.
#[derive(Default)]
struct Lookahead {
    /// Each token, with the mask for the one after it.
    steps: VecDeque<(u32, Option<Mask>)>,
    /// A copy of the matcher, after all the steps.
    matcher: Option<Box<Matcher>>,
}

impl Constraint {
    pub(super) fn new(mut matcher: Matcher) -> Result<Self> {
        Ok(Self { next: Mask::of(&mut matcher)?, matcher: Box::new(matcher), ahead: Mutex::default() })
    }

    /// Returns a copy for another request. It shares no memory that grows, and no limit on its work.
    pub fn for_request(&self) -> Self {
        Self { matcher: Box::new(self.matcher.deep_clone()), next: self.next.clone(), ahead: Mutex::default() }
    }

    /// Returns the mask for the next token, or `None` if the grammar is complete.
    pub fn mask(&self) -> Option<&Mask> {
        self.next.as_ref()
    }

    /// Returns the mask for the token after `drafts`, or `None` if the grammar refuses them or ends with them.
    pub fn mask_after(&self, drafts: &[DraftToken]) -> Option<Mask> {
        let mut ahead = self.ahead.lock().unwrap_or_else(PoisonError::into_inner);
        let mut mask = self.next.clone();
        for (depth, &DraftToken { token, .. }) in drafts.iter().enumerate() {
            mask.filter(|mask| mask.allows(token))?;
            if ahead.steps.get(depth).is_none_or(|&(walked, _)| walked != token) {
                ahead.turn(&self.matcher, depth, token);
            }
            mask = ahead.steps[depth].1.clone();
        }
        mask
    }

    /// Yields the drafts that are forced after `drafts`, up to the first choice.
    pub fn forced_after(&self, drafts: &[DraftToken]) -> impl Iterator<Item = DraftToken> + use<'_> {
        let mut drafts = drafts.to_vec();
        std::iter::from_fn(move || {
            drafts.push(DraftToken::forced(self.mask_after(&drafts)?.forced?));
            drafts.last().copied()
        })
    }

    /// Moves past a token that [`Constraint::mask`] allows.
    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(unusable)?;
        let ahead = self.ahead.get_mut().unwrap_or_else(PoisonError::into_inner);
        self.next = match ahead.steps.pop_front() {
            Some((walked, mask @ Some(_))) if walked == token => mask,
            _ => {
                *ahead = Lookahead::default();
                Mask::of(&mut self.matcher)?
            }
        };
        Ok(())
    }
}

impl Lookahead {
    /// Keeps the first `depth` steps, and then takes `token`. A step that fails only ends the walk: if the request
    /// comes to emit that token, [`Constraint::advance`] meets the error again.
    fn turn(&mut self, origin: &Matcher, depth: usize, token: u32) {
        if self.steps.len() > depth {
            self.steps.truncate(depth);
            self.matcher = None;
        }
        let behind = if self.matcher.is_none() { &self.steps } else { &VecDeque::new() };
        let tokens: Vec<_> = behind.iter().map(|&(walked, _)| walked).chain([token]).collect();
        let matcher = self.matcher.get_or_insert_with(|| Box::new(origin.clone()));
        let mask = matcher.consume_tokens(&tokens).ok().and_then(|()| Mask::of(matcher).ok()?);
        self.steps.push_back((token, mask));
    }
}

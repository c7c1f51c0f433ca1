//! Drafting with a drafter that pays for each step, such as a draft model.

use super::draft::{Block, Proposal, load_of};
use crate::Result;
use crate::backend::{Backend, DraftToken};
use crate::draft::{Context, Drafter, SHORT_BACKLOG, copies_after};
use crate::engine::{Engine, Request};
use crate::schedule::{Backlog, Step, StopRule, Timing};

/// An answer is taken to go on for this many tokens, or for as long as it has run if that is more.
const EXPECTED_TOKENS: usize = 96;

impl<B: Backend> Engine<B> {
    /// Takes steps for as long as `rule` lets any request go on.
    pub(super) fn propose_in_steps(&mut self, blocks: &[Block], rule: &StopRule) -> Result<Proposal> {
        let (drafter, _) = self.drafter.as_mut().expect("blocks are reserved only if there is a drafter");
        let contexts: Vec<_> = blocks.iter().map(|block| self.running[block.index].context(block.own_limit)).collect();
        let goes_on = |number: usize, drafts: &[DraftToken]| {
            let Context { text, grammar, max_drafts, .. } = contexts[number];
            let copy = text.filter(|_| blocks[number].may_continue).and_then(|text| copies_after(text, drafts).next());
            let mask = grammar.map(|grammar| grammar.mask_after(drafts));
            let copy = copy.filter(|copy| mask.iter().flatten().all(|mask| mask.allows(copy.token)));
            let has_room = drafts.len() < max_drafts && !matches!(mask, Some(None));
            has_room && self.planner.goes_on(rule, blocks[number].rule, drafts, copy)
        };
        let mut going: Vec<_> = (0..blocks.len()).filter(|&number| goes_on(number, &[])).collect();

        // A schedule that weighs costs catches up by as many rows in a round as a prefill takes, so nobody stalls.
        let spare_rows = if matches!(rule, StopRule::Survival(_)) { self.prefill_rows } else { usize::MAX };
        catch_up(&mut **drafter, going.iter().map(|&number| &contexts[number]), spare_rows, self.prefill_rows)?;
        going.retain(|&number| drafter.backlog(&contexts[number]) <= SHORT_BACKLOG);

        let mut proposal = Proposal { blocks: vec![Vec::new(); blocks.len()], passes: Vec::new() };
        let mut steps = Vec::new();
        drafter.propose(&contexts, &mut self.draft)?;
        while let Some(&first) = going.first() {
            let (depth, start) = (proposal.blocks[first].len(), self.stopwatch.now());
            drafter.step(&contexts, &going, &mut proposal.blocks, &mut self.draft)?;
            let load = load_of(going.iter().map(|&number| &blocks[number]));
            proposal.passes.push(Timing { load, seconds: self.stopwatch.now() - start });
            let added = going.iter().map(|&number| (blocks[number].rule, proposal.blocks[number][depth..].to_vec()));
            steps.push(Step { depth, added: added.collect() });
            going.retain(|&number| proposal.blocks[number].len() > depth && goes_on(number, &proposal.blocks[number]));
        }
        self.planner.learn_steps(&steps, blocks.len());
        Ok(proposal)
    }

    /// Returns what the drafter must read before it can draft for a running request.
    pub(super) fn backlog(&mut self, index: usize) -> Backlog {
        let request = &self.running[index];
        match self.drafter.as_mut().map_or(0, |(drafter, _)| drafter.backlog(&request.context(0))) {
            ..=SHORT_BACKLOG => Backlog::default(),
            rows => Backlog { rows: rows as f64, rows_per_token: rows as f64 / request.expected_tokens() as f64 },
        }
    }
}

/// Has the drafter read the contexts' long backlogs in turn, in passes of up to `pass_rows`, until `spare_rows` are spent.
fn catch_up<'a, B: Backend>(
    drafter: &mut dyn Drafter<B>,
    contexts: impl Iterator<Item = &'a Context<'a>>,
    mut spare_rows: usize,
    pass_rows: usize,
) -> Result<()> {
    for context in contexts {
        while let backlog = drafter.backlog(context)
            && backlog > SHORT_BACKLOG
            && spare_rows > 0
        {
            let rows = backlog.min(spare_rows).min(pass_rows);
            drafter.catch_up(context, rows)?;
            spare_rows -= rows;
        }
    }
    Ok(())
}

impl Request {
    /// Guesses how many more tokens the answer will have.
    fn expected_tokens(&self) -> usize {
        EXPECTED_TOKENS.max(self.generated()).min(self.max_len - self.tokens.len())
    }
}

//! Dividing `kv_cache_bytes` between the pages of the KV cache and the states that a target holds beside them.
//!
//! Memory that either has taken is reused and not given back. So each has a share of its own, which bounds their sum.

use std::sync::Arc;

use super::Config;
use super::request::ContextLimit;
use super::states::StateCache;
use crate::backend::{Backend, PAGE};
use crate::draft::DrafterInfo;
use crate::model::{PagePool, Target};
use crate::{Result, ensure};

/// Finished requests' pages are kept for their prefixes up to this many bytes, and this many pages.
pub(super) const PREFIX_CACHE_BYTES: usize = 512 << 20;
const PREFIX_CACHE_PAGES: usize = 1 << 14;
/// The shares start out such that requests of this many tokens would fill both at once.
const TYPICAL_TOKENS: usize = 4096;

/// What `kv_cache_bytes` pays for.
pub(super) struct Budget {
    pub pool: PagePool,
    pub states: StateCache,
    /// The longest request that is then allowed.
    pub context: ContextLimit,
}

impl Budget {
    pub fn new<B: Backend>(config: &Config, target: &dyn Target<B>, drafter: Option<&DrafterInfo>) -> Result<Self> {
        let (info, model_reason) = (target.info(), target.context_limit_reason());
        let max_context = config.max_context.unwrap_or(info.max_positions);
        ensure!(
            (2..=info.max_positions).contains(&max_context),
            Invalid,
            "max_context must be from 2 to the model's {} positions, got {max_context}{}",
            info.max_positions,
            model_reason.map_or(String::new(), |reason| format!("; {reason}"))
        );
        let (bytes, shares_prefixes) = (config.kv_cache_bytes, config.prefix_cache && info.paged);
        let page_bytes = info.page_bytes + drafter.map_or(0, |info| info.page_bytes);
        // These count a request's length in pages.
        let state_bytes = |pages: usize| StateCache::most_bytes(info.state, pages * PAGE, config.prefill_rows);
        let request_bytes = |pages: usize| pages * page_bytes + state_bytes(pages);
        ensure!(
            bytes >= request_bytes(1),
            Invalid,
            "kv_cache_bytes must be at least {}, for a request of one page of {PAGE} tokens; got {bytes}",
            request_bytes(1)
        );

        // This is the longest request that fits if it has all the memory to itself.
        let longest = largest(max_context.div_ceil(PAGE), |pages| request_bytes(pages) <= bytes);
        let typical = longest.min(TYPICAL_TOKENS / PAGE);
        let in_proportion = bytes as u128 * state_bytes(typical) as u128 / request_bytes(typical).max(1) as u128;
        let snapshot_room = StateCache::snapshot_room(info.state, config.max_batch) * usize::from(shares_prefixes);
        let for_a_full_batch = config.max_batch.saturating_mul(state_bytes(longest)).saturating_add(snapshot_room);
        // The pages hold the context that the user has named, or else at least half of the longest.
        let promised_pages = if config.max_context.is_some() { longest } else { longest.div_ceil(2) };
        let state_share = (in_proportion as usize).min(for_a_full_batch).min(bytes - promised_pages * page_bytes);
        let state_share = state_share.max(state_bytes(promised_pages));
        let pages = (bytes - state_share).checked_div(page_bytes).unwrap_or(usize::MAX);

        let allowed = largest(longest.min(pages), |pages| state_bytes(pages) <= state_share);
        let context = match allowed * PAGE {
            tokens if tokens < max_context => {
                let mut reason = format!("the KV cache's {bytes} bytes of memory hold no more; raise kv_cache_bytes");
                if allowed < longest {
                    let most = max_context.min(longest * PAGE);
                    reason += &format!(", or set max_context={most} to run fewer requests at once");
                }
                ContextLimit { tokens, reason: Some(reason.into()) }
            }
            _ => ContextLimit {
                tokens: max_context,
                reason: model_reason.filter(|_| config.max_context.is_none()).map(Arc::from),
            },
        };
        let prefix_pages =
            if shares_prefixes { (PREFIX_CACHE_BYTES / page_bytes.max(1)).clamp(1, PREFIX_CACHE_PAGES) } else { 0 };
        let states = StateCache::new(info.state, state_share, config.prefill_rows, shares_prefixes);
        Ok(Self { pool: PagePool::new(pages, prefix_pages), states, context })
    }
}

/// Returns the largest number up to `most` that fits, given that 0 does and that no number fits after one that does
/// not.
fn largest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let bits = (0..usize::BITS).rev().map(|bit| 1 << bit);
    bits.fold(0, |found, bit| if found + bit <= most && fits(found + bit) { found + bit } else { found })
}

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
/// The shares are such that requests of this many tokens would fill both at once.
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
        let page_bytes = (info.page_bytes + drafter.map_or(0, |info| info.page_bytes)).max(1);
        // These count a request's length in pages.
        let state_bytes = |pages: usize| StateCache::most_bytes(info.state, pages * PAGE, config.prefill_rows);
        let request_bytes = |pages: usize| pages * page_bytes + state_bytes(pages);
        let longest = |most: usize, fits: &dyn Fn(usize) -> bool| (1..=most).take_while(|&pages| fits(pages)).count();
        ensure!(
            bytes >= request_bytes(1),
            Invalid,
            "kv_cache_bytes must be at least {}, for a request of one page of {PAGE} tokens; got {bytes}",
            request_bytes(1)
        );

        let most_pages = max_context.div_ceil(PAGE);
        let typical = longest(most_pages.min(TYPICAL_TOKENS / PAGE), &|pages| request_bytes(pages) <= bytes);
        let fair_share = (bytes as u128 * state_bytes(typical) as u128 / request_bytes(typical) as u128) as usize;
        let snapshot_room = StateCache::snapshot_room(info.state, config.max_batch) * usize::from(shares_prefixes);
        let state_share =
            fair_share.min(config.max_batch.saturating_mul(state_bytes(most_pages)).saturating_add(snapshot_room));
        let pages = (bytes - state_share) / page_bytes;

        let context = match longest(most_pages.min(pages), &|pages| state_bytes(pages) <= state_share) * PAGE {
            tokens if tokens < max_context => {
                let reason = format!("the KV cache's {bytes} bytes of memory hold no more; raise kv_cache_bytes");
                ContextLimit { tokens, reason: Some(reason.into()) }
            }
            _ => ContextLimit {
                tokens: max_context,
                reason: model_reason.filter(|_| config.max_context.is_none()).map(Arc::from),
            },
        };
        let prefix_pages =
            if shares_prefixes { (PREFIX_CACHE_BYTES / page_bytes).clamp(1, PREFIX_CACHE_PAGES) } else { 0 };
        let states = StateCache::new(info.state, state_share, config.prefill_rows, shares_prefixes);
        Ok(Self { pool: PagePool::new(pages, prefix_pages), states, context })
    }
}

//! Bringing the caches of the target and the drafter up to the tokens that a round kept.

use super::commit::Kept;
use crate::backend::{Backend, Rows};
use crate::draft::Extension;
use crate::engine::Engine;
use crate::engine::recovery::catch_panic;
use crate::model::{KeptRows, TargetOutput};

impl<B: Backend> Engine<B> {
    pub(super) fn update_caches(&mut self, kept: &[Kept], output: &dyn TargetOutput<B>) {
        let rows = kept.iter().map(|kept| KeptRows { request: self.running[kept.index].id, rows: kept.rows.len() });
        self.target.keep(&rows.collect::<Vec<_>>());
        self.extend_drafter(kept, output.features());
        for Kept { index, rows } in kept {
            let request = &mut self.running[*index];
            request.cached += rows.len();
            request.rows_reported = request.rows_reported.max(request.cached);
            debug_assert!(request.cached < request.tokens.len());
            // Pages hold the drafter's keys too, so others may share them only if the drafter has filled them.
            if !request.drafter_is_behind {
                self.pool.publish(request.options.cache_salt, &request.pages, &request.tokens[..request.cached]);
            }
        }
    }

    /// Adds the kept rows to the drafter's contexts. If that fails, those requests go on without drafts.
    fn extend_drafter(&mut self, kept: &[Kept], features: Rows<B>) {
        let Some((drafter, info)) = &mut self.drafter else { return };
        let current: Vec<_> = kept.iter().filter(|kept| !self.running[kept.index].drafter_is_behind).collect();
        let extensions = current.iter().map(|Kept { index, rows }| {
            let request = &self.running[*index];
            let count = rows.len().min(info.max_positions.saturating_sub(request.cached));
            Extension {
                request: request.id,
                pages: &request.pages,
                rows: rows.start..rows.start + count,
                tokens: Some(&request.tokens[request.cached..][..count]),
                cell: request.cached,
                position: request.cached,
            }
        });
        let extensions: Vec<_> = extensions.collect();
        if extensions.is_empty() {
            return;
        }
        if let Err(error) = catch_panic(|| drafter.extend(features, &extensions)) {
            current.iter().for_each(|kept| self.running[kept.index].drafter_is_behind = true);
            self.report_drafter_failure(current.iter().map(|kept| kept.index), &error);
        }
    }
}

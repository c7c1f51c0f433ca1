//! The tokens and features behind each page of the KV cache.
//!
//! The target does not run a prefix that a request finds in the cache. A foreign drafter cannot share pages, so it is
//! given that prefix from here.

use std::ops::Range;

use super::NewRows;
use crate::backend::PAGE;

struct Page {
    tokens: [u32; PAGE],
    features: Vec<f32>,
}

pub(super) struct History {
    feature_width: usize,
    pages: Vec<Page>,
}

impl History {
    pub fn new(feature_width: usize) -> Self {
        Self { feature_width, pages: Vec::new() }
    }

    pub fn page_bytes(&self) -> usize {
        PAGE * (size_of::<u32>() + self.feature_width * size_of::<f32>())
    }

    /// Notes what a request's cells hold from `start` on.
    pub fn record(&mut self, pages: &[u32], start: usize, tokens: &[u32], features: &[f32]) {
        let width = self.feature_width;
        for (row, &token) in tokens.iter().enumerate() {
            let (number, cell) = (pages[(start + row) / PAGE] as usize, (start + row) % PAGE);
            let empty = || Page { tokens: [0; PAGE], features: vec![0.0; PAGE * width] };
            self.pages.resize_with(self.pages.len().max(number + 1), empty);
            let page = &mut self.pages[number];
            page.tokens[cell] = token;
            page.features[cell * width..][..width].copy_from_slice(&features[row * width..][..width]);
        }
    }

    /// Appends what some of a request's cells hold to `rows`.
    pub fn replay(&self, pages: &[u32], cells: Range<usize>, rows: &mut NewRows) {
        for cell in cells {
            let (page, cell) = (&self.pages[pages[cell / PAGE] as usize], cell % PAGE);
            rows.tokens.push(page.tokens[cell]);
            rows.features.extend(&page.features[cell * self.feature_width..][..self.feature_width]);
        }
    }
}

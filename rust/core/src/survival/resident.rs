//! Survival on a GPU, for a serving stack whose host never sees a confidence.

use super::Calibration;
use crate::Result;
use crate::backend::cuda::{Cuda, Values};

impl Calibration {
    /// Queues a kernel that computes [`Calibration::survival`] into the f32 tensor `out`. Both tensors are
    /// [requests, width]. A confidence that is no probability counts as 0, since a kernel cannot raise.
    pub fn resident_survival(&self, cuda: &Cuda, confidence: Values, requests: usize, out: Values) -> Result<()> {
        let temperatures: Vec<f32> = self.temperatures().iter().map(|&temperature| temperature as f32).collect();
        cuda.survival(&temperatures, confidence, requests, out)
    }
}

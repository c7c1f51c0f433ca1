//! Stage 2: turn confidences into the chance that each prefix of a block survives verification.

mod calibration;
mod online;

pub use calibration::{Calibration, calibration_error};
pub use online::Estimator;

use crate::backend::sampling::sigmoid;

fn logit(p: f32) -> f32 {
    (p / (1.0 - p)).ln()
}

//! Survival and scheduling on the device, for callers whose host never sees a confidence.

use super::Cuda;
use super::memory::Buffer;
use super::records::{Address, PAYLOAD_WORDS, THREADS, Values, WARPS, payload, records};
use crate::schedule::{Policy, RoundCost};
use crate::survival::Calibration;
use crate::{Error, Result, ensure};

/// Ranking takes time in the square of this.
pub(super) const MAX_CANDIDATES: usize = 1 << 16;

records! {
    Candidates { survival: Values, limits: Values, requests: u32, width: u32 }
    Cost { knots: Address, fixed: f64, rows: f64, count: u32, unused: u32 }
}

/// The host needs only its size, and its second word: the budget.
pub(super) type History = [u64; 3 + 2 * MAX_CANDIDATES + 2 * (MAX_CANDIDATES + 1)];

impl Cuda {
    /// As [`Calibration::survival`], from `confidence` to f32 `out`, both [requests, width].
    pub fn survival(&self, calibration: &Calibration, confidence: Values, requests: usize, out: Values) -> Result<()> {
        let temperatures: Vec<f32> = calibration.temperatures().iter().map(|&each| each as f32).collect();
        let width = temperatures.len();
        check_size(requests, width)?;
        let (temperatures, blocks) = (payload(bytemuck::cast_slice(&temperatures)), requests.div_ceil(THREADS));
        self.device.launch("survive", blocks, &[&confidence, &temperatures, &(requests as u32), &(width as u32), &out])
    }
}

fn check_size(requests: usize, width: usize) -> Result<()> {
    ensure!(
        width <= PAYLOAD_WORDS && requests.saturating_mul(width.max(1)) <= MAX_CANDIDATES,
        Invalid,
        "on a GPU a round may have {MAX_CANDIDATES} drafts, and a request {PAYLOAD_WORDS}; got {requests} requests of {width}"
    );
    Ok(())
}

/// The state of [`crate::schedule::Scheduler`], on a device. It serves one cost table.
#[derive(Default)]
pub struct Schedule {
    knots: Buffer<[f64; 3]>,
    keys: Buffer<u64>,
    history: Buffer<u32>,
}

impl Schedule {
    /// From `survival` [requests, width] and `limits` ([requests] or none) to i64 `lengths` [requests].
    pub fn plan(
        &mut self,
        cuda: &Cuda,
        (policy, cost): (&Policy, &RoundCost),
        [survival, limits]: [Values; 2],
        width: usize,
        lengths: Values,
    ) -> Result<()> {
        let (device, requests) = (cuda.device, cost.base.requests);
        check_size(requests, width)?;
        let candidates = Candidates { survival, limits, requests: requests as u32, width: width as u32 };
        let by_rule = |count: usize, threshold: f32| {
            let count = count.min(width) as u32;
            device.launch("plan_by_rule", requests.div_ceil(THREADS), &[&candidates, &count, &threshold, &lengths])
        };
        let policy: u32 = match *policy {
            _ if requests * width == 0 => return by_rule(0, 0.0),
            Policy::Fixed(count) => return by_rule(count, 0.0),
            Policy::Threshold(least) => return by_rule(width, least),
            Policy::User(_) => {
                return Err(Error::Unsupported("a schedule function runs on the host; name a policy".into()));
            }
            Policy::EarlyStop => 0,
            Policy::Lagged => 1,
            Policy::Auto => 2,
        };
        if self.history.len() == 0 {
            self.knots.upload(cuda, &cost.table.knots())?;
            self.history.zeroed(cuda, size_of::<History>() / 4)?;
        }
        let (count, history) = (requests * width, self.history.address());
        let keys = self.keys.resize(cuda, count)?;
        let cost = Cost {
            knots: self.knots.address(),
            fixed: cost.fixed(),
            rows: cost.base.rows as f64,
            count: self.knots.len() as u32,
            unused: 0,
        };
        device.launch("list_candidates", requests.div_ceil(THREADS), &[&candidates, &keys])?;
        device.launch("sort_candidates", count.div_ceil(WARPS), &[&keys, &(count as u32), &history])?;
        device.launch("plan", 1, &[&keys, &candidates.requests, &candidates.width, &policy, &cost, &history, &lengths])
    }

    /// As [`crate::schedule::Scheduler::budget`]. It waits for the stream.
    pub fn budget(&self, cuda: &Cuda) -> Result<Option<usize>> {
        let words = self.history.download(cuda, self.history.len().min(2))?;
        Ok(words.get(1).and_then(|&word| (word as usize).checked_sub(1)))
    }
}

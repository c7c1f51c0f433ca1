//! What drafts have lately been worth, so that a round at any load can tell whether to make them.

const BINS: usize = 20;
/// The most rounds of one request that are remembered.
const MEMORY: f64 = 40.0;

/// A fading histogram of survival.
pub(super) struct Forecast {
    /// For each range of survival, likeliest first: how many drafts fell in it, and their sum.
    bins: [[f64; 2]; BINS],
    rounds: f64,
}

impl Forecast {
    /// It starts from a couple of rounds of a fair drafter.
    pub fn new(width: usize) -> Self {
        let mut forecast = Self { bins: [[0.0; 2]; BINS], rounds: 0.0 };
        let fair: Vec<f32> = (1..=width).map(|length| 0.7f32.powi(length as i32)).collect();
        (0..2).for_each(|_| forecast.learn(&fair));
        forecast
    }

    /// Adds one request's block.
    pub fn learn(&mut self, survival: &[f32]) {
        self.fade(((MEMORY - 1.0) / self.rounds).min(1.0));
        self.rounds += 1.0;
        for &survival in survival {
            let [count, sum] = &mut self.bins[(((1.0 - survival) * BINS as f32) as usize).min(BINS - 1)];
            (*count, *sum) = (*count + 1.0, *sum + f64::from(survival));
        }
    }

    pub fn fade(&mut self, factor: f64) {
        self.rounds *= factor;
        // What has all but gone is cleared, before it turns denormal and slow.
        self.bins
            .as_flattened_mut()
            .iter_mut()
            .for_each(|value| *value = if *value < 1e-9 { 0.0 } else { *value * factor });
    }

    /// For one request, as the bar is lowered: the drafts that would be verified, and accepted.
    pub fn choices(&self) -> impl Iterator<Item = [f64; 2]> {
        self.bins.iter().scan([0.0; 2], |total, [count, sum]| {
            *total = [total[0] + count / self.rounds, total[1] + sum / self.rounds];
            Some(*total)
        })
    }
}

//! Files: configs and weights are translated here, once, into explicit types.

mod drafter;
mod json;
mod rope;
mod target;
mod weights;

pub use drafter::{DrafterConfig, MarkovKind};
pub use json::{Json, check_replaceable, check_version, write_json};
pub use rope::Rope;
pub use target::TargetConfig;
pub use weights::Weights;

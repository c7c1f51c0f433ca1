//! Whether a trained drafter suits a target.

use crate::checkpoint::{ChainConfig, DrafterConfig, ModelSpec};
use crate::model::{TargetInfo, check_layers};
use crate::{Result, ensure};

/// What a drafter's config says of the target that it was trained for.
pub struct Expectation<'a> {
    spec: &'a ModelSpec,
    layer_ids: &'a [i32],
    target_name: &'a Option<String>,
    target_hidden: usize,
    target_layers: Option<usize>,
}

impl<'a> From<&'a DrafterConfig> for Expectation<'a> {
    fn from(config: &'a DrafterConfig) -> Self {
        let DrafterConfig { ref spec, ref layer_ids, ref target_name, target_hidden, target_layers, .. } = *config;
        Self { spec, layer_ids, target_name, target_hidden, target_layers }
    }
}

impl<'a> From<&'a ChainConfig> for Expectation<'a> {
    fn from(config: &'a ChainConfig) -> Self {
        let ChainConfig { ref spec, ref layer_ids, ref target_name, target_hidden, target_layers, .. } = *config;
        Self { spec, layer_ids, target_name, target_hidden, target_layers }
    }
}

/// Checks that a drafter suits a target whose tokenizer has `real_tokens`. Where the target's vocabulary is
/// padded beyond those, the drafter's may be padded further.
pub fn check_fit<'a>(drafter: impl Into<Expectation<'a>>, target: TargetInfo, real_tokens: usize) -> Result<()> {
    const MAX_PADDING: usize = 1024;
    let drafter = drafter.into();
    let origin = drafter.target_name.as_ref().map_or(String::new(), |name| format!("it was trained for {name}, so "));
    let remedy = format!("{origin}use a drafter trained for this model, or make one with `dspark train`");
    let (hidden, vocab) = (drafter.target_hidden, drafter.spec.vocab);
    let key = if hidden == drafter.spec.hidden { "hidden_size" } else { "target_hidden_size" };
    ensure!(
        hidden == target.hidden,
        Invalid,
        "the drafter's {key} is {hidden}, and the model's is {}; {remedy}",
        target.hidden
    );
    let padded = real_tokens < target.vocab && (target.vocab..target.vocab + MAX_PADDING).contains(&vocab);
    ensure!(
        vocab == target.vocab || padded,
        Invalid,
        "the drafter's vocab_size is {vocab}, and the model's is {}; {remedy}",
        target.vocab
    );
    let layers = drafter.target_layers.unwrap_or(target.layers);
    ensure!(
        layers == target.layers,
        Invalid,
        "the drafter's num_target_layers is {layers}, and the model has {}; {remedy}",
        target.layers
    );
    check_layers(drafter.layer_ids, target.layers)
}

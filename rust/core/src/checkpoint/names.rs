//! Brings a target's safetensors files to the one set of names and meanings that its layers are loaded by.

use super::Weights;
use super::families::MAX_EXPERTS;
use super::weights::Conversion;
use crate::Result;

/// What may stand before the names of a language model's layers, embedding and final norm. A model that was saved
/// without its head, as `LlamaModel` saves it, has nothing there.
const PREFIXES: [&str; 5] = ["model.language_model.", "language_model.model.", "language_model.", "model.", ""];

/// How a family's files differ from Llama's.
#[derive(Clone, Copy, Default)]
pub(super) struct Conventions {
    /// Whether the files also hold encoders of images or sound, which are passed over.
    pub is_multimodal: bool,
    /// Parts of names, each as the files have it and then as the layers ask for it.
    pub names: &'static [[&'static str; 2]],
    /// Whether the weights of the norms, but for the delta rule's, are stored as their differences from 1.
    pub norms_lack_one: bool,
}

impl Conventions {
    /// Takes the tensors of a head for multi-token prediction out of `weights`, under a chain drafter's names.
    pub fn take_mtp_head(self, weights: &mut Weights) -> Weights {
        let prefix = if weights.has("model.mtp.fc.weight") { "model.mtp." } else { "mtp." };
        let mut head = weights.split_off(|name| name.starts_with(prefix));
        head.rename(|stored| Some(stored[prefix.len()..].into()), move |ours| format!("{prefix}{ours}"));
        head.convert(|name| self.norms_lack_one && name.contains("norm"), Conversion::AddOne);
        head
    }

    pub fn apply(self, weights: &mut Weights) -> Result<()> {
        let has_layers = |prefix: &&str| weights.names().any(|name| name.starts_with(&format!("{prefix}layers.")));
        let prefix = PREFIXES.into_iter().find(has_layers).unwrap_or("model.");
        let ours = |stored: &str| {
            let name = match stored.strip_prefix(prefix) {
                _ if stored == "lm_head.weight" || stored == "language_model.lm_head.weight" => "lm_head.weight".into(),
                Some(rest) => format!("model.{rest}"),
                None if self.is_multimodal => return None,
                None => stored.into(),
            };
            Some(self.names.iter().fold(name, |name, [stored, ours]| name.replace(stored, ours)))
        };
        let stored = move |ours: &str| {
            let name = self.names.iter().fold(ours.to_owned(), |name, [stored, ours]| name.replace(ours, stored));
            name.strip_prefix("model.").map_or(name.clone(), |rest| format!("{prefix}{rest}"))
        };
        weights.rename(ours, stored);
        weights.ignore("rotary_emb.inv_freq");

        let is_plain_norm = |name: &str| name.ends_with("norm.weight") && !name.ends_with("linear_attn.norm.weight");
        weights.convert(|name| self.norms_lack_one && is_plain_norm(name), Conversion::AddOne);
        weights.convert(|name| name.ends_with(".A_log"), Conversion::NegatedExp);
        separate_experts(weights)
    }
}

/// Gives each expert tensors of its own, where one tensor holds a matrix of every expert.
pub fn separate_experts(weights: &mut Weights) -> Result<()> {
    for name in Vec::from_iter(weights.names().map(str::to_owned)) {
        let Some((module, matrix)) = name.rsplit_once('.').filter(|(module, _)| module.ends_with(".experts")) else {
            continue;
        };
        let Some(&[count @ ..=MAX_EXPERTS, rows, _]) = weights.shape(&name) else { continue };
        let matrices = if matrix == "gate_up_proj" { &["gate_proj", "up_proj"][..] } else { &[matrix] };
        let names = (0..count)
            .flat_map(|expert| matrices.iter().map(move |matrix| format!("{module}.{expert}.{matrix}.weight")));
        weights.split(&name, names.map(|name| (name, rows / matrices.len())).collect())?;
    }
    Ok(())
}

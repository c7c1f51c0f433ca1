//! Rotary embedding settings, in every spelling that configs use.

use std::f64::consts::TAU;

use super::Json;
use super::json::MAX_SIZE;
use crate::{Error, Result, ensure};

const ORIGINAL: &str = "original_max_position_embeddings";

/// The angle of each pair at position 1, and a factor on the rotated vectors.
#[derive(Clone, Debug)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    pub scale: f32,
}

impl Rope {
    /// Reads `rope_parameters`, or the older `rope_scaling` with a top-level `rope_theta`.
    ///
    /// Also returns how many positions the model is meant for, which scaling may stretch.
    pub(super) fn read(config: &Json, head_dim: usize) -> Result<(Self, usize)> {
        let mut settings = Self::settings(config)?;
        if settings.has("full_attention") {
            settings = settings.child("full_attention")?;
        }
        let setting = |key, default| settings.or(key, config.or(key, default)?);
        let theta: f64 = setting("rope_theta", 10_000.0)?;
        let partial: f64 = setting("partial_rotary_factor", 1.0)?;
        let declared = config.size("max_position_embeddings")?;
        // As in transformers, the length of pretraining at the top of a config wins over the one in these settings.
        let original = config.size_or(ORIGINAL, settings.size_or(ORIGINAL, declared)?)? as f64;
        let kind: String = settings.or("rope_type", settings.or("type", "default".into())?)?;
        let source = &settings.source;
        ensure!(
            partial == 1.0 || kind == "proportional",
            Unsupported,
            "{source}: partial_rotary_factor {partial} is not supported"
        );

        // These are computed in f32, as in the reference, because at long range their rounding shows in the angles.
        let plain = |pair: usize| f64::from((theta as f32).powf(2.0 * pair as f32 / head_dim as f32).recip());
        let pairs = 0..head_dim / 2;
        let (mut scale, mut stretched) = (1.0, 0.0);
        let frequencies: Vec<f64> = match kind.as_str() {
            "default" => pairs.map(plain).collect(),
            "linear" | "proportional" => {
                let (factor, turning) = (settings.or("factor", 1.0)?, (partial * head_dim as f64 / 2.0) as usize);
                if kind == "linear" {
                    stretched = original * factor;
                }
                pairs.map(|pair| if pair < turning { plain(pair) / factor } else { 0.0 }).collect()
            }
            "llama3" => {
                let factor: f64 = settings.required("factor")?;
                let (low, high): (f64, f64) =
                    (settings.required("low_freq_factor")?, settings.required("high_freq_factor")?);
                let kept = |pair| ((original * plain(pair) / TAU - low) / (high - low)).clamp(0.0, 1.0);
                pairs.map(|pair| plain(pair) * (kept(pair) + (1.0 - kept(pair)) / factor)).collect()
            }
            "yarn" => {
                let factor: f64 = settings.or("factor", declared as f64 / original)?;
                let [low, high] = yarn_ramp(&settings, original, theta, head_dim)?;
                (scale, stretched) = (yarn_scale(&settings, factor)?, original * factor);
                let slowed = |pair| ((pair as f64 - low) / (high - low)).clamp(0.0, 1.0);
                pairs.map(|pair| plain(pair) * (1.0 - slowed(pair) + slowed(pair) / factor)).collect()
            }
            _ => {
                return Err(Error::Unsupported(format!(
                    "{source}: rope_type {kind:?} is not supported, only default, linear, llama3, yarn and proportional"
                )));
            }
        };
        ensure!(
            frequencies.iter().chain([&scale]).all(|x| x.is_finite()),
            Checkpoint,
            "{source}: rope_theta and factor must be positive"
        );
        let rope = Self { frequencies: frequencies.into_iter().map(|x| x as f32).collect(), scale: scale as f32 };
        Ok((rope, declared.max(stretched as usize).min(MAX_SIZE)))
    }

    /// Returns the object that holds a config's rotary settings.
    pub(super) fn settings(config: &Json) -> Result<Json> {
        let given = [config.optional_child("rope_scaling")?, config.optional_child("rope_parameters")?];
        Ok(given.into_iter().flatten().find(|settings| !settings.is_empty()).unwrap_or_else(|| config.clone()))
    }

    /// Takes `partial_rotary_factor` out of a config, wherever it stands, for a caller that applies it or ignores it.
    pub(super) fn take_partial_factor(config: &mut Json, default: f64) -> Result<f64> {
        const KEY: &str = "partial_rotary_factor";
        let factor = Self::settings(config)?.or(KEY, config.or(KEY, default)?)?;
        config.remove(KEY);
        for holder in ["rope_scaling", "rope_parameters"] {
            if let Some(mut settings) = config.optional_child(holder)? {
                settings.remove(KEY);
                config.set(holder, settings.fields().clone().into());
            }
        }
        Ok(factor)
    }
}

/// Returns the pairs between which YaRN moves from the plain frequency to the slowed one.
fn yarn_ramp(settings: &Json, original: f64, theta: f64, head_dim: usize) -> Result<[f64; 2]> {
    let pair = |key, default| -> Result<f64> {
        let turns = settings.optional(key)?.filter(|&turns: &f64| turns != 0.0).unwrap_or(default);
        Ok(head_dim as f64 * (original / (TAU * turns)).ln() / (2.0 * theta.ln()))
    };
    let (mut low, mut high) = (pair("beta_fast", 32.0)?, pair("beta_slow", 1.0)?);
    if settings.or("truncate", true)? {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min(head_dim as f64 - 1.0));
    Ok([low, if high == low { high + 0.001 } else { high }])
}

fn yarn_scale(settings: &Json, factor: f64) -> Result<f64> {
    let scale = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let (own, all) = (settings.or("mscale", 0.0)?, settings.or("mscale_all_dim", 0.0)?);
    settings.or("attention_factor", if own != 0.0 && all != 0.0 { scale(own) / scale(all) } else { scale(1.0) })
}

//! The mixers that carry a state from token to token: LFM2's short convolution, and Qwen3.5's gated delta net.

use super::residual::Residual;
use crate::Result;
use crate::backend::{
    Activation, Backend, Convolution, ConvolutionShape, DeltaRule, DeltaShape, Rows, StateArgs, Tensor,
};
use crate::checkpoint::ModelSpec;
use crate::model::loader::Projection;
use crate::model::pass::Recurrence;
use crate::model::{Loader, Pass};

/// It projects its input, convolves that, applies a delta rule if it has one, and projects the result.
pub(super) struct Recurrent<B: Backend> {
    layer: usize,
    /// Where the convolution's state starts in a slot. The delta rule's follows it.
    state_offset: usize,
    input: B::Matrix,
    convolution: Convolution<B>,
    rule: Option<DeltaRule<B>>,
    out: B::Matrix,
}

impl<B: Backend> Recurrent<B> {
    /// Loads the short convolution of the layer with this name and number.
    pub fn load_convolution(
        loader: &mut Loader<B>,
        (name, layer): (&str, usize),
        model: &ModelSpec,
        shape: ConvolutionShape,
        bias: bool,
    ) -> Result<Self> {
        let (name, hidden) = (|part: &str| format!("{name}.conv.{part}"), model.hidden);
        Ok(Self {
            layer,
            state_offset: model.state_before(layer),
            input: loader.linear(&name("in_proj"), [3 * hidden, hidden], bias, Activation::Plain)?,
            convolution: load_taps(loader, &name("conv"), shape, bias)?,
            rule: None,
            out: loader.linear(&name("out_proj"), [hidden, hidden], bias, Activation::Plain)?,
        })
    }

    pub fn load_delta_net(
        loader: &mut Loader<B>,
        (name, layer): (&str, usize),
        model: &ModelSpec,
        convolution: ConvolutionShape,
        shape: DeltaShape,
    ) -> Result<Self> {
        let (name, hidden, backend) = (|part: &str| format!("{name}.linear_attn.{part}"), model.hidden, loader.backend);
        let qkv = loader.projection(&name("in_proj_qkv"), [shape.qkv_width(), hidden], false)?;
        let z = loader.projection(&name("in_proj_z"), [shape.value_width(), hidden], false)?;
        // An error in these two would build up in the state.
        let b = loader.exact_projection(&name("in_proj_b"), [shape.value_heads, hidden])?;
        let a = loader.exact_projection(&name("in_proj_a"), [shape.value_heads, hidden])?;
        let rule = DeltaRule {
            shape,
            // The checkpoint's reader has turned these logarithms into the rates.
            decay_rates: backend.buffer(&loader.weights.vector(&name("A_log"), shape.value_heads)?)?,
            decay_biases: backend.buffer(&loader.weights.vector(&name("dt_bias"), shape.value_heads)?)?,
            norm: loader.norm(&name("norm"), shape.value_dim)?,
            eps: model.norm_eps,
        };
        Ok(Self {
            layer,
            state_offset: model.state_before(layer),
            input: Projection::fuse(backend, &[&qkv, &z, &b, &a], Activation::Plain)?,
            convolution: load_taps(loader, &name("conv1d"), convolution, false)?,
            rule: Some(rule),
            out: loader.linear(&name("out_proj"), [hidden, shape.value_width()], false, Activation::Plain)?,
        })
    }

    /// Mixes the rows in `pass.normed`, adds the result to the residual stream, and puts the drafts' inputs aside.
    pub fn forward(&self, pass: &mut Pass<B>, residual: &Residual<B>) -> Result<()> {
        let Pass { backend, normed, projected, spare, inner, recurrence, .. } = pass;
        let Recurrence { store, sequences, draft_rows, draft_count, draft_inputs } = recurrence;
        backend.linear(normed.view(), &self.input, projected)?;
        draft_inputs[self.layer].reshape(backend, *draft_count, projected.cols())?;
        backend.gather(projected.view(), Some(draft_rows), &mut draft_inputs[self.layer], 0)?;
        self.mix(backend, projected.view(), StateArgs { sequences, offset: self.state_offset }, store, [spare, inner])?;
        residual.add(pass, &self.out)
    }

    /// Advances the states by drafts of the last pass. The pass's sequences now count their rows among those.
    pub fn replay(&self, pass: &mut Pass<B>) -> Result<()> {
        let Pass { backend, spare, inner, recurrence: Recurrence { store, sequences, draft_inputs, .. }, .. } = pass;
        let args = StateArgs { sequences, offset: self.state_offset };
        self.mix(backend, draft_inputs[self.layer].view(), args, store, [spare, inner])
    }

    fn mix(
        &self,
        backend: &B,
        inputs: Rows<B>,
        args: StateArgs<B>,
        store: &mut B::StateStore,
        [convolved, out]: [&mut Tensor<B>; 2],
    ) -> Result<()> {
        let Some(rule) = &self.rule else { return backend.convolve(inputs, &self.convolution, &args, store, out) };
        backend.convolve(inputs, &self.convolution, &args, store, convolved)?;
        let args = StateArgs { offset: args.offset + self.convolution.shape.state_len(), ..args };
        backend.apply_delta_rule(
            convolved.view(),
            inputs.columns(convolved.cols()..inputs.cols()),
            rule,
            &args,
            store,
            out,
        )
    }
}

fn load_taps<B: Backend>(
    loader: &mut Loader<B>,
    name: &str,
    shape: ConvolutionShape,
    bias: bool,
) -> Result<Convolution<B>> {
    let ConvolutionShape { channels, taps, .. } = shape;
    let by_channel = loader.weights.floats(&format!("{name}.weight"), &[channels, 1, taps])?;
    let by_tap: Vec<_> =
        (0..taps * channels).map(|index| by_channel[index % channels * taps + index / channels]).collect();
    let bias = if bias { loader.weights.vector(&format!("{name}.bias"), channels)? } else { vec![0.0; channels] };
    Ok(Convolution { shape, weights: loader.backend.buffer(&by_tap)?, bias: loader.backend.buffer(&bias)? })
}

//! The feed-forwards that hold a mixture of experts.

use super::feed_forward::GatedMlp;
use super::residual::Residual;
use crate::Result;
use crate::backend::{Activation, Backend, GateFunction, Routing};
use crate::checkpoint::{ExpertsSpec, GatedMlpSpec, ModelSpec};
use crate::model::loader::Projection;
use crate::model::{Loader, Pass};

/// The experts, and the rule by which rows choose among them.
struct Experts<B: Backend> {
    count: usize,
    routing: Routing<B>,
    gate_up: B::Experts,
    down: B::Experts,
}

impl<B: Backend> Experts<B> {
    /// Loads the experts within the module `name`.
    fn load(loader: &mut Loader<B>, name: &str, hidden: usize, spec: ExpertsSpec, scales: &[f32]) -> Result<Self> {
        let (backend, count) = (loader.backend, spec.count);
        let load = |expert| GatedMlp::load(loader, &format!("{name}.experts.{expert}"), hidden, spec.mlp);
        let (gate_up, down) =
            (0..count).map(load).map(|mlp| mlp.map(|mlp| (mlp.gate_up, mlp.down))).collect::<Result<_>>()?;
        let biases = match spec.has_selection_bias {
            true => loader.weights.vector(&format!("{name}.expert_bias"), count)?,
            false => vec![0.0; count],
        };
        let routing = Routing { rule: spec.routing, biases: backend.buffer(&biases)?, scales: backend.buffer(scales)? };
        Ok(Self { count, routing, gate_up: backend.experts(gate_up)?, down: backend.experts(down)? })
    }

    /// Runs the rows of `pass.normed` through the experts that the router's logits in `pass.projected` choose. The
    /// result replaces those logits.
    fn forward(&self, pass: &mut Pass<B>) -> Result<()> {
        let backend = &pass.backend;
        backend.route(pass.projected.view().columns(0..self.count), &self.routing, &mut pass.choices)?;
        backend.linear_experts(pass.normed.view(), &self.gate_up, &pass.choices, &mut pass.inner)?;
        backend.linear_experts(pass.inner.view(), &self.down, &pass.choices, &mut pass.spare)?;
        backend.mix_experts(&pass.spare, &pass.choices, self.routing.rule.top_k, &mut pass.projected)
    }
}

/// A mixture of experts, as in Qwen and LFM2.
pub(super) struct Mixture<B: Backend> {
    /// After the experts' logits it gives the shared expert's gate, if there is one.
    router: B::Matrix,
    experts: Experts<B>,
    shared: Option<GatedMlp<B>>,
}

impl<B: Backend> Mixture<B> {
    /// Loads the module `name`.
    pub fn load(
        loader: &mut Loader<B>,
        name: &str,
        hidden: usize,
        spec: ExpertsSpec,
        shared: Option<GatedMlpSpec>,
    ) -> Result<Self> {
        let logits = loader.exact_projection(&format!("{name}.gate"), [spec.count, hidden])?;
        let gate =
            shared.map(|_| loader.exact_projection(&format!("{name}.shared_expert_gate"), [1, hidden])).transpose()?;
        Ok(Self {
            router: Projection::fuse(
                loader.backend,
                &Vec::from_iter([&logits].into_iter().chain(&gate)),
                Activation::Plain,
            )?,
            shared: shared
                .map(|mlp| GatedMlp::load(loader, &format!("{name}.shared_expert"), hidden, mlp))
                .transpose()?,
            experts: Experts::load(loader, name, hidden, spec, &vec![spec.scale; spec.count])?,
        })
    }

    pub fn forward(&self, pass: &mut Pass<B>, residual: &Residual<B>) -> Result<()> {
        pass.backend.linear(pass.normed.view(), &self.router, &mut pass.projected)?;
        if let Some(shared) = &self.shared {
            let gate = pass.projected.view().columns(self.experts.count..self.experts.count + 1);
            pass.backend.linear(pass.normed.view(), &shared.gate_up, &mut pass.spare)?;
            pass.backend.gate(GateFunction::Sigmoid, gate, pass.spare.view(), &mut pass.spare_operand)?;
        }
        self.experts.forward(pass)?;
        if let Some(shared) = &self.shared {
            pass.backend.linear_add(pass.spare_operand.view(), &shared.down, &mut pass.projected)?;
        }
        residual.add_projected(pass)
    }
}

/// Gemma 4's MLP and experts, which read the residual stream through different norms.
pub(super) struct MlpBesideExperts<B: Backend> {
    norm_eps: f32,
    mlp: GatedMlp<B>,
    mlp_output_norm: B::Buffer<f32>,
    router_norm: B::Buffer<f32>,
    router: B::Matrix,
    experts_input_norm: B::Buffer<f32>,
    experts: Experts<B>,
    experts_output_norm: B::Buffer<f32>,
}

impl<B: Backend> MlpBesideExperts<B> {
    /// Loads those of the layer called `layer`.
    pub fn load(
        loader: &mut Loader<B>,
        layer: &str,
        model: &ModelSpec,
        mlp: GatedMlpSpec,
        spec: ExpertsSpec,
    ) -> Result<Self> {
        let (name, hidden, backend) = (|part: &str| format!("{layer}.{part}"), model.hidden, loader.backend);
        let mut router_norm = loader.weights.vector(&name("router.scale"), hidden)?;
        router_norm.iter_mut().for_each(|weight| *weight /= (hidden as f32).sqrt());
        let scales = loader.weights.vector(&name("router.per_expert_scale"), spec.count)?;
        let router = loader.exact_projection(&name("router.proj"), [spec.count, hidden])?;
        Ok(Self {
            norm_eps: model.norm_eps,
            mlp: GatedMlp::load(loader, &name("mlp"), hidden, mlp)?,
            mlp_output_norm: loader.norm(&name("post_feedforward_layernorm_1"), hidden)?,
            router_norm: backend.buffer(&router_norm)?,
            router: Projection::fuse(backend, &[&router], Activation::Plain)?,
            experts_input_norm: loader.norm(&name("pre_feedforward_layernorm_2"), hidden)?,
            experts: Experts::load(loader, layer, hidden, spec, &scales)?,
            experts_output_norm: loader.norm(&name("post_feedforward_layernorm_2"), hidden)?,
        })
    }

    pub fn forward(&self, pass: &mut Pass<B>, residual: &Residual<B>) -> Result<()> {
        let (backend, eps) = (pass.backend.clone(), self.norm_eps);
        backend.linear(pass.normed.view(), &self.mlp.gate_up, &mut pass.inner)?;
        backend.linear(pass.inner.view(), &self.mlp.down, &mut pass.projected)?;
        backend.norm(&pass.projected, &self.mlp_output_norm, eps, &mut pass.spare_operand)?;

        backend.norm(&pass.x, &self.router_norm, eps, &mut pass.normed)?;
        backend.linear(pass.normed.view(), &self.router, &mut pass.projected)?;
        backend.norm(&pass.x, &self.experts_input_norm, eps, &mut pass.normed)?;
        self.experts.forward(pass)?;
        backend.norm(&pass.projected, &self.experts_output_norm, eps, &mut pass.spare)?;

        backend.add_scaled(&mut pass.spare, &pass.spare_operand, 1.0)?;
        std::mem::swap(&mut pass.spare, &mut pass.projected);
        residual.add_projected(pass)
    }
}

//! The feed-forward half of a layer.

use super::experts::{Mixture, MlpBesideExperts};
use super::residual::Residual;
use crate::Result;
use crate::backend::{Activation, Backend};
use crate::checkpoint::{FeedForwardSpec, GatedMlpSpec, ModelSpec};
use crate::model::loader::Projection;
use crate::model::{Loader, Pass};

pub(super) enum FeedForward<B: Backend> {
    GatedMlp(GatedMlp<B>),
    Experts(Mixture<B>),
    MlpBesideExperts(MlpBesideExperts<B>),
}

impl<B: Backend> FeedForward<B> {
    /// Loads the feed-forward of the layer called `layer`.
    pub fn load(loader: &mut Loader<B>, layer: &str, model: &ModelSpec, spec: FeedForwardSpec) -> Result<Self> {
        let name = format!("{layer}.mlp");
        match spec {
            FeedForwardSpec::GatedMlp(spec) => GatedMlp::load(loader, &name, model.hidden, spec).map(Self::GatedMlp),
            FeedForwardSpec::Experts { experts, shared } => {
                Mixture::load(loader, &name, model.hidden, experts, shared).map(Self::Experts)
            }
            FeedForwardSpec::MlpBesideExperts { mlp, experts } => {
                MlpBesideExperts::load(loader, layer, model, mlp, experts).map(Self::MlpBesideExperts)
            }
        }
    }

    /// Transforms the rows in `pass.normed`, and adds the result to the residual stream.
    pub fn forward(&self, pass: &mut Pass<B>, residual: &Residual<B>) -> Result<()> {
        match self {
            Self::GatedMlp(mlp) => mlp.forward(pass, residual),
            Self::Experts(mixture) => mixture.forward(pass, residual),
            Self::MlpBesideExperts(both) => both.forward(pass, residual),
        }
    }
}

pub(super) struct GatedMlp<B: Backend> {
    /// The gate and up projections as one matrix, whose product also applies the activation and the gate.
    pub gate_up: B::Matrix,
    pub down: B::Matrix,
}

impl<B: Backend> GatedMlp<B> {
    /// Loads the module `name`.
    pub fn load(loader: &mut Loader<B>, name: &str, hidden: usize, spec: GatedMlpSpec) -> Result<Self> {
        let GatedMlpSpec { intermediate, activation, bias } = spec;
        assert!(activation.is_gated());
        let name = |part: &str| format!("{name}.{part}");
        // The copies on the host are freed before the next matrix is read.
        let gate_up = {
            let gate = loader.projection(&name("gate_proj"), [intermediate, hidden], bias)?;
            let up = loader.projection(&name("up_proj"), [intermediate, hidden], bias)?;
            Projection::fuse(loader.backend, &[&gate, &up], activation)?
        };
        Ok(Self { gate_up, down: loader.linear(&name("down_proj"), [hidden, intermediate], bias, Activation::Plain)? })
    }

    fn forward(&self, pass: &mut Pass<B>, residual: &Residual<B>) -> Result<()> {
        pass.backend.linear(pass.normed.view(), &self.gate_up, &mut pass.inner)?;
        residual.add(pass, &self.down)
    }
}

//! The per-request inputs of a call to a stage: sampling options and integers, each on the host or on a GPU.

use dspark_core::backend::cuda::{Buffer, Cuda, Requests, Values};
use dspark_core::backend::sampling::{Sampling, mix};
use dspark_core::ensure;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::device::Location;
use crate::dlpack::Array;
use crate::errors::Result;
use crate::options::{Params, random_key};

/// The tensors of a `SamplingBatch`, in the order of [`Requests::columns`].
const COLUMNS: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "seed"];

/// The sampling options of each request.
pub struct Batch {
    /// With whether the key is a seed. Unseeded requests have fresh keys.
    each: Vec<(Sampling, bool)>,
    /// Those of a `SamplingBatch` that are on a GPU. The others are in `each`.
    columns: [Option<Array>; 5],
    seed_couples: bool,
    key: u64,
}

impl Batch {
    pub fn new(py: Python, params: Option<&Bound<PyAny>>, count: usize) -> Result<Self> {
        static FOR_STAGES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (mut each, tensors): (Vec<Params>, [Option<Bound<PyAny>>; 5]) =
            FOR_STAGES.import(py, "dspark._generation.params", "for_stages")?.call1((params, count))?.extract()?;
        let seed_couples = each.first().is_some_and(Params::seed_couples);
        if let [shared] = each[..] {
            each.resize(count, shared);
        }
        let mut columns = [const { None }; 5];
        for ((name, tensor), column) in COLUMNS.into_iter().zip(tensors).zip(&mut columns) {
            let Some(array) = Array::optional(name, tensor.as_ref(), count)? else { continue };
            if array.place != Location::Host {
                *column = Some(array);
            } else if ["top_k", "seed"].contains(&name) {
                each.iter_mut().zip(array.integers()?).for_each(|(params, value)| params.set_integer(name, value));
            } else {
                each.iter_mut().zip(array.floats()?).try_for_each(|(params, value)| params.set_float(name, value))?;
            }
        }
        let key = random_key()?;
        let each = each
            .iter()
            .zip(0..)
            .map(|(params, index)| Ok((params.sampling(mix(key, index), false)?, params.is_seeded())));
        Ok(Self { each: each.collect::<Result<_>>()?, columns, seed_couples, key })
    }

    /// The options, unless only the device knows some of them.
    pub fn known(&self) -> Option<&[(Sampling, bool)]> {
        self.columns.iter().all(Option::is_none).then_some(&self.each)
    }

    pub fn on_host(&self) -> Result<&[(Sampling, bool)]> {
        self.columns.iter().flatten().try_for_each(|column| column.check_place(Location::Host))?;
        Ok(&self.each)
    }

    pub fn on_gpu(&self, cuda: &Cuda) -> Result<Requests<'_>> {
        let mut columns = [Values::default(); 5];
        for ((name, array), column) in COLUMNS.into_iter().zip(&self.columns).zip(&mut columns) {
            let Some(array) = array else { continue };
            if ["top_k", "seed"].contains(&name) {
                array.check_integers()?;
            }
            *column = array.values(cuda)?;
        }
        Ok(Requests {
            count: self.each.len(),
            each: &self.each,
            columns,
            seed_couples: self.seed_couples,
            key: self.key,
        })
    }
}

/// Device memory for the integer inputs that a stage is given on the host.
#[derive(Default)]
pub struct Staging([Buffer<u32>; 5]);

impl Staging {
    /// Each input in place on the device, or else checked and uploaded.
    pub fn integers<const N: usize>(&mut self, cuda: &Cuda, arrays: [Option<&Array>; N]) -> Result<[Values; N]> {
        let mut values = [Values::default(); N];
        for (index, array) in arrays.into_iter().enumerate() {
            let Some(array) = array else { continue };
            array.check_integers()?;
            values[index] = match array.place {
                Location::Host => {
                    self.0[index].stage(cuda, &array.indices()?, array.shape.get(1).map_or(1, |&width| width))?
                }
                Location::Cuda(_) => array.values(cuda)?,
            };
        }
        Ok(values)
    }
}

/// Fails if the host can see that some of these token ids do not exist.
pub fn check_known_tokens(array: &Array, vocab: usize) -> Result<()> {
    if array.place == Location::Host {
        dspark_core::model::check_tokens(array.name, &array.indices()?, vocab)?;
    }
    Ok(())
}

/// Fails if the host can see that the coupled rule is asked for without `positions`.
pub fn check_positions(batch: &Batch, has_positions: bool) -> Result<()> {
    let is_coupled =
        |(sampling, _): &(Sampling, bool)| sampling.rule() == dspark_core::backend::sampling::Rule::Coupled;
    ensure!(
        has_positions || !batch.known().unwrap_or_default().iter().any(is_coupled),
        Invalid,
        "the coupled rule, which a seed selects, needs positions=: where each first draft would stand"
    );
    Ok(())
}

//! The per-request inputs of a call to a stage: sampling options and integers, each on the host or on a GPU.

use dspark_core::backend::cuda::{Buffer, Cuda, Requests, Values};
use dspark_core::backend::sampling::{RequestSampling, Rule, mix};
use dspark_core::ensure;
use pyo3::prelude::*;

use crate::device::Location;
use crate::dlpack::Array;
use crate::draws;
use crate::errors::Result;
use crate::hooks::hooks;
use crate::options::{Params, random_key};

/// The tensors of a `SamplingBatch`, in the order of [`Requests::columns`].
const COLUMNS: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "seed"];

/// The sampling options of each request.
pub struct Batch {
    each: Vec<RequestSampling>,
    /// The tensors of a `SamplingBatch` that are on a GPU. The others have been read into `each`.
    columns: [Option<Array>; 5],
    seed_couples: bool,
    key: u64,
    /// The rule that judges each request, unless only the device knows some. It is kept apart from `each`, since
    /// [`Batch::for_drawing`] may have a request of the rejection rule draw as a coupled one does.
    rules: Vec<Rule>,
}

impl Batch {
    /// Reads `params` for `count` requests, and leaves on a GPU what is there.
    pub fn new(py: Python, params: Option<&Bound<PyAny>>, count: usize) -> Result<Self> {
        Self::read(py, params, count, Ok)
    }

    /// Reads `params` for `count` requests, and waits for a copy of what is on a GPU.
    pub fn copied_to_host(py: Python, params: Option<&Bound<PyAny>>, count: usize) -> Result<Self> {
        Self::read(py, params, count, |array| array.into_host(py))
    }

    fn read(
        py: Python,
        params: Option<&Bound<PyAny>>,
        count: usize,
        fetch: impl Fn(Array) -> Result<Array>,
    ) -> Result<Self> {
        let (mut each, tensors): (Vec<Params>, [Option<Bound<PyAny>>; 5]) =
            hooks()?.split_params.bind(py).call1((params, count))?.extract()?;
        let seed_couples = each.first().is_some_and(Params::seed_couples);
        if let [shared] = each[..] {
            each.resize(count, shared);
        }
        let mut columns = [const { None }; 5];
        for ((name, tensor), column) in COLUMNS.into_iter().zip(tensors).zip(&mut columns) {
            let Some(array) = Array::optional(name, tensor.as_ref(), count)? else { continue };
            let array = fetch(array)?;
            if array.location != Location::Host {
                *column = Some(array);
            } else if ["top_k", "seed"].contains(&name) {
                each.iter_mut().zip(array.integers()?).for_each(|(params, value)| params.set_integer(name, value));
            } else {
                each.iter_mut().zip(array.floats()?).try_for_each(|(params, value)| params.set_float(name, value))?;
            }
        }
        let key = random_key()?;
        let each = each.iter().enumerate().map(|(index, params)| {
            Ok(RequestSampling::new(params.sampling(key, false)?, params.is_seeded(), key, index))
        });
        let batch = Self { each: each.collect::<Result<_>>()?, columns, seed_couples, key, rules: Vec::new() };
        Ok(Self { rules: batch.known().iter().map(|request| request.sampling.rule()).collect(), ..batch })
    }

    /// Takes any noise that the engine has attached to the `params` that it passed to a drafter written in Python. A
    /// seeded run under the rejection rule then repeats itself, as it does with our own drafters.
    pub fn for_drawing(mut self, params: Option<&Bound<PyAny>>) -> Result<Self> {
        let Some(noise) = params.map(|params| params.getattr_opt("noise")).transpose()?.flatten() else {
            return Ok(self);
        };
        for (request, key) in self.each.iter_mut().zip(noise.extract::<Vec<u64>>()?) {
            if request.sampling.rule() == Rule::Rejection {
                let sampling = request.sampling.with_gumbel_noise(mix(key, draws::count() as u64));
                *request = RequestSampling { sampling, is_seeded: true };
            }
        }
        Ok(self)
    }

    /// Returns each request's options, or none at all if only the device knows some of them.
    pub fn known(&self) -> &[RequestSampling] {
        if self.columns.iter().all(Option::is_none) { &self.each } else { &[] }
    }

    pub fn known_rules(&self) -> Vec<Rule> {
        self.rules.clone()
    }

    pub fn on_host(&self) -> Result<&[RequestSampling]> {
        self.columns.iter().flatten().try_for_each(|column| column.check_location(Location::Host))?;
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
    /// Returns each input on the device: in place if it is there, and otherwise checked and uploaded.
    pub fn integers<const N: usize>(&mut self, cuda: &Cuda, arrays: [Option<&Array>; N]) -> Result<[Values; N]> {
        let mut values = [Values::default(); N];
        for (index, array) in arrays.into_iter().enumerate() {
            let Some(array) = array else { continue };
            array.check_integers()?;
            values[index] = match array.location {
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
    if array.location == Location::Host {
        dspark_core::model::check_tokens(array.name, &array.indices()?, vocab)?;
    }
    Ok(())
}

/// Converts an argument that counts rows.
pub fn row_count(name: &str, value: i64) -> Result<usize> {
    ensure!(u32::try_from(value).is_ok(), Invalid, "{name} must be from 0 to {}, got {value}", u32::MAX);
    Ok(value as usize)
}

/// Returns the positions that were given, or else those that the engine has attached to the `params` that it passed to
/// a drafter written in Python.
pub fn positions_of<'py>(
    given: Option<&Bound<'py, PyAny>>,
    params: Option<&Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    match (given, params) {
        (None, Some(params)) => params.getattr_opt(pyo3::intern!(params.py(), "positions")),
        _ => Ok(given.cloned()),
    }
}

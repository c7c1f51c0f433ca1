//! `dspark._core.Chain`, the weights of an Eagle3 drafter or of a native model's head for multi-token prediction.

use std::path::PathBuf;
use std::sync::Arc;

use dspark_core::checkpoint::{ChainConfig, StoredChain};
use dspark_core::draft::{Chain, check_fit, stored_calibration};
use dspark_core::survival::Calibration;
use pyo3::prelude::*;

use crate::calibration::PyCalibration;
use crate::callback::describe;
use crate::device::{Device, PyBackend, SharedWeights, with_backend};
use crate::errors::{Result, invalid};
use crate::models::{NativeModel, PyTables};

#[pyclass(name = "Chain", module = "dspark._core", frozen)]
pub struct PyChain {
    weights: SharedWeights,
    pub calibration: Calibration,
}

impl PyChain {
    pub fn get<B: PyBackend>(&self, backend: &B) -> Result<Arc<Chain<B>>> {
        self.weights.get(backend, "the drafter")
    }

    fn load(
        py: Python,
        device: &Device,
        stored: StoredChain,
        tables: &PyTables,
        real_tokens: Option<usize>,
    ) -> Result<SharedWeights> {
        let quantization = device.fastest_for_drafter();
        with_backend!(&device.backend, |backend| backend.load(py, || {
            let chain = Chain::load(backend, stored, &*tables.get(backend)?, real_tokens, quantization)?;
            Ok(SharedWeights::new(backend, chain))
        }))
    }
}

#[pymethods]
impl PyChain {
    #[staticmethod]
    fn is_eagle(folder: PathBuf) -> Result<bool> {
        Ok(ChainConfig::is_eagle(&folder)?)
    }

    #[staticmethod]
    fn eagle_target_name(folder: PathBuf) -> Result<Option<String>> {
        Ok(ChainConfig::read_eagle_target(&folder)?)
    }

    #[staticmethod]
    fn check_eagle(folder: PathBuf, target: &Bound<PyAny>, real_tokens: Option<usize>) -> Result<()> {
        let target = describe(target)?;
        Ok(check_fit(&ChainConfig::read_eagle(&folder, target.layers)?, target, real_tokens.unwrap_or(usize::MAX))?)
    }

    #[staticmethod]
    fn eagle(
        py: Python,
        device: &Device,
        folder: PathBuf,
        target_layers: usize,
        tables: &PyTables,
        real_tokens: Option<usize>,
    ) -> Result<Self> {
        let stored = StoredChain::open_eagle(&folder, target_layers)?;
        let calibration = stored_calibration(&folder, stored.config.num_drafts)?;
        Ok(Self { weights: Self::load(py, device, stored, tables, real_tokens)?, calibration })
    }

    #[staticmethod]
    fn mtp(py: Python, model: &NativeModel, real_tokens: Option<usize>) -> Result<Self> {
        let stored = model.mtp_head.clone().ok_or_else(|| invalid("this model has no MTP head".into()))?;
        let (calibration, tables) = (Calibration::identity(stored.config.num_drafts), model.tables(&model.device));
        Ok(Self { weights: Self::load(py, &model.device, stored, &tables, real_tokens)?, calibration })
    }

    #[getter]
    fn calibration(&self) -> PyCalibration {
        PyCalibration(self.calibration.clone())
    }
}
